"""The stream targets through which a client reaches the TCP ports of a sandbox."""

from typing import Annotated

from msgspec import Meta

from workbridge.protocol.api.documents import ApiDocument
from workbridge.protocol.claims import IsolationKey
from workbridge.protocol.link.offer import MAX_LISTED_PORTS
from workbridge.protocol.link.streams import StreamTarget

PORTS_FEATURE = "ports"

Port = Annotated[int, Meta(ge=1, le=65535)]


class PortTarget(StreamTarget, frozen=True):
    """One TCP connection to `port` of the private loopback of the sandbox of `key`."""

    feature = PORTS_FEATURE

    key: IsolationKey
    port: Port


class PortListTarget(StreamTarget, frozen=True):
    """Sends one `PortList` as JSON, in one message."""

    feature = PORTS_FEATURE

    key: IsolationKey


class PortList(ApiDocument, kw_only=True):
    ports: Annotated[list[Port], Meta(max_length=MAX_LISTED_PORTS)]
    """The TCP ports on which commands listen, in ascending order."""
