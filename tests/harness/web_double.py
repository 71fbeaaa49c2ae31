"""Stand-ins on loopback for an outside JSON service and for a site's proxy."""

import json
import socket
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import wait


@contextmanager
def json_service(answer, certificate=None):
    """Yields its port. `answer(request)` gives a status and a document."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, document = answer(self)
            self.send_response(status)
            self.send_header("Content-Length", str(len(data := json.dumps(document).encode())))
            self.end_headers()
            self.wfile.write(data)

        do_POST = do_GET

    with _serving(Handler, certificate) as port:
        yield port


@contextmanager
def proxy_to(port):
    """Yields its URL. Whatever it is asked to connect to, it connects to that port on loopback."""

    class Handler(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            with socket.create_connection(("127.0.0.1", port)) as far:
                self.send_response(200)
                self.end_headers()
                other = {far: self.connection, self.connection: far}
                while ready := wait(other, 30):
                    if not (data := ready[0].recv(1 << 16)):
                        return
                    other[ready[0]].sendall(data)

    with _serving(Handler) as own:
        yield f"http://127.0.0.1:{own}"


@contextmanager
def _serving(handler, certificate=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if certificate:
            certificate.configure_cert(context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
