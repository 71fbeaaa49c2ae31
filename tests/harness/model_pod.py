"""A double for vLLM's server in a pod. It has vLLM's routes for health and sleep, and no model.

An answer names the pod. `{"hold": true}` keeps a request in hand until /tmp/go is there.
"""

import json
import os
import socket
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

GO, ASLEEP = "/tmp/go", "/tmp/asleep"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    timeout = 5

    def do_GET(self):
        self.answer(200, {"is_sleeping": os.path.exists(ASLEEP), "vllm_config": "text"})

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if self.path.startswith("/sleep"):
            open(ASLEEP, "w").close()
        elif self.path == "/wake_up":
            os.remove(ASLEEP)
        elif os.path.exists(ASLEEP):
            return self.answer(500, {"error": "a request reached it in its sleep"})
        while asked.get("hold") and not os.path.exists(GO):
            time.sleep(0.02)
        return self.answer(200, {"pod": socket.gethostname()})

    def answer(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    ThreadingHTTPServer(("", 8000), Handler).serve_forever()
