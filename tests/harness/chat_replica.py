"""A replica that streams a chat answer as vLLM does: the head at once, and the tokens later.

Its query says how it behaves: `first` and `gap` are delays in seconds, `each` is a further delay
for every request in flight, and `look` is a process whose state it reports. After `/break` it
answers all but its health check with 500.
"""

import json
import os
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True
    broken = False
    in_flight = set()

    def do_GET(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(500 if Handler.broken and url.path != "/health" else 200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        Handler.broken |= url.path == "/break"
        self.in_flight.add(self)
        with suppress(ConnectionError):
            self.stream(dict(parse_qsl(url.query)), json.loads(body or "{}"))
        self.in_flight.remove(self)

    do_POST = do_GET

    def stream(self, query, asked):
        seen = {"pid": os.getpid(), "path": self.path, "headers": dict(self.headers)}
        seen["size"] = len(json.dumps(asked.get("messages")))
        if pid := query.get("look"):
            seen["state"] = Path(f"/proc/{pid}/stat").read_text().split()[2]
        time.sleep(float(query.get("first", 0)) + float(query.get("each", 0)) * len(self.in_flight))
        for word in ("one", "two", "three"):
            self.send_event({"choices": [{"delta": {"content": word}}], "seen": seen})
            time.sleep(float(query.get("gap", 0)))
        if asked.get("stream_options", {}).get("include_usage"):
            self.send_event({"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 3}})
        self.wfile.write(b"data: [DONE]\n\n")

    def send_event(self, event):
        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
