"""A replica for tests and benchmarks. It says what it was asked, and what it saw on arrival."""

import json
import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    healthy = True

    def do_GET(self):
        arrived, url = time.monotonic(), urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        states = [
            Path(f"/proc/{pid}/stat").read_text().split()[2]
            for pid in query.get("look", "").split()
        ]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if url.path == "/events":
            return self.send_events(Path(query["go"]))
        Handler.healthy &= url.path != "/sicken"
        time.sleep(float(query.get("sleep", 0)))
        answer = {
            "arrived": arrived,
            "states": states,
            "path": self.path,
            "body": body.decode(),
            "headers": dict(self.headers),
            "pid": os.getpid(),
            "port": os.environ["PORT"],
            "version": os.environ.get("VERSION"),
        }
        data = json.dumps(answer).encode()
        self.send_response(200 if Handler.healthy else 500)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return self.wfile.write(data)

    do_POST = do_GET

    def send_events(self, go):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b"data: first\n\n")
        while not go.exists():
            time.sleep(0.01)
        self.wfile.write(b"data: second\n\n")

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
