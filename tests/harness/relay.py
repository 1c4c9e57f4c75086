"""A TCP relay on loopback whose connections a test can close or stall."""

import socket
import threading
from contextlib import suppress

from tests.harness.daemons import reserve_port


class Relay:
    def __init__(self, target_port):
        self.target_port = target_port
        self.port = reserve_port()
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self.is_refusing = False
        self._forwarding = threading.Event()
        self._forwarding.set()
        self._sockets = set()
        self._listener = socket.create_server(("127.0.0.1", self.port))
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                self._connect_upstream(self._listener.accept()[0])

    def _connect_upstream(self, downstream):
        try:
            if self.is_refusing:
                raise ConnectionRefusedError
            upstream = socket.create_connection(("127.0.0.1", self.target_port))
        except OSError:
            return downstream.close()
        self._sockets |= {downstream, upstream}
        for source, sink in ((downstream, upstream), (upstream, downstream)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._forward_bytes, args=(source, sink), daemon=True).start()
        return None

    def _forward_bytes(self, source, sink):
        with suppress(OSError):
            while (data := source.recv(65536)) and self._forwarding.wait():
                sink.sendall(data)
        self._forwarding.wait()
        for connection in (source, sink):
            self._shut_down_socket(connection)

    def _shut_down_socket(self, connection):
        """Shut down `connection`. It closes once both forwarding threads drop their references."""
        self._sockets.discard(connection)
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    def cut(self, refuse=False):
        """Close every connection. With `refuse`, also close new ones until `restore` is called."""
        self.is_refusing = refuse
        for connection in list(self._sockets):
            self._shut_down_socket(connection)

    def stall(self):
        """Forward no data, and no close, until `restore` is called."""
        self._forwarding.clear()

    def restore(self):
        """Accept connections and forward data again."""
        self.is_refusing = False
        self._forwarding.set()

    def close(self):
        self._shut_down_socket(self._listener)
        self._listener.close()
        self.cut()
        self.restore()
