"""Opens descriptors in the sandbox's network namespace, which the worker cannot enter."""

import os
import socket
from contextlib import suppress

from .wire import LoopbackResource, ResponseType, send_response


def send_resource(response_descriptor: int, resource: int) -> None:
    """Send a new `LoopbackResource` on the socket `response_descriptor`, and close that."""
    with socket.socket(fileno=response_descriptor) as channel, suppress(OSError):
        descriptor = _open_resource(resource)
        try:
            send_response(channel, ResponseType.DONE, descriptors=[descriptor])
        finally:
            os.close(descriptor)


def _open_resource(resource: int) -> int:
    match resource:
        case LoopbackResource.IPV4_SOCKET:
            return socket.socket(socket.AF_INET).detach()
        case LoopbackResource.IPV6_SOCKET:
            return socket.socket(socket.AF_INET6).detach()
        case LoopbackResource.IPV4_TABLE:
            return os.open("/proc/self/net/tcp", os.O_RDONLY)
        case _:
            return os.open("/proc/self/net/tcp6", os.O_RDONLY)
