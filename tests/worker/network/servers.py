"""HTTP servers on the loopback interface that simulate internet hosts."""

import datetime
import http.server
import select
import socket
import ssl
import threading
from contextlib import contextmanager, suppress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class BaseHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)

    def send_reply(self, content, status=200, headers=()):
        self.send_response(status)
        for name, value in [*headers, ("Content-Length", len(content))]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)


class EchoHandler(BaseHandler):
    """Responds to a GET with `hello`, and a POST with its body."""

    def do_GET(self):
        self.server.seen.append((self.path, self.headers))
        self.send_reply(b"hello")

    def do_POST(self):
        self.send_reply(self.read_body())


class UpstreamProxyHandler(EchoHandler):
    """An upstream proxy. It tunnels only to `server.routes`, a map of authority to local port."""

    def do_CONNECT(self):
        self.server.seen.append((self.path, self.headers))
        self.close_connection = True
        if self.path not in self.server.routes:
            self.send_reply(b"", 403)
            return
        target = socket.create_connection(("127.0.0.1", self.server.routes[self.path]))
        self.send_response(200)
        self.end_headers()
        splice_sockets(self.connection, target)


def splice_sockets(client, target):
    peers = {target: client, client: target}
    with target, suppress(OSError):
        while data := (source := select.select(list(peers), [], [])[0][0]).recv(65536):
            peers[source].sendall(data)


class _BacklogServer(http.server.ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def run_server(handler, *, host="127.0.0.1", tls=None, **attributes):
    """Yield a running server that has `port`, `attributes`, and a list `seen` for its requests."""
    server = _BacklogServer((host, 0), handler)
    vars(server).update(seen=[], port=server.server_address[1], **attributes)
    if tls:
        server.socket = tls.wrap_socket(
            server.socket, server_side=True, do_handshake_on_connect=False
        )
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def create_certificate(directory, *names):
    """Return a server's TLS context for `names`, and the CA file that a client must trust."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, names[0])])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName(list(map(x509.DNSName, names))), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (directory / "ca.pem").write_bytes(certificate.public_bytes(pem))
    (directory / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "ca.pem", directory / "key.pem")
    return context, directory / "ca.pem"
