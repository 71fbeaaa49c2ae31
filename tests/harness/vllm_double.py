"""A replica with vLLM's sleep routes. Like vLLM, it has them only in development mode."""

import json
import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    sleeping, working, calls = False, 0, []

    def do_GET(self):
        status, answer = 200, {"pid": os.getpid(), "calls": Handler.calls}
        route = (self.command, self.path) if os.environ.get("VLLM_SERVER_DEV_MODE") else None
        if route == ("GET", "/is_sleeping"):
            answer = {"is_sleeping": Handler.sleeping}
        elif route in (("POST", "/sleep?level=1"), ("POST", "/wake_up")):
            status = int(os.environ.get("SLEEP_STATUS", 200))
            Handler.sleeping = self.path != "/wake_up" and status == 200
            Handler.calls.append(self.path + " while working" * Handler.working)
        elif Handler.sleeping:
            Handler.calls.append(f"{self.path} while asleep")
        elif self.path == "/v1/slow":
            Handler.working = 1
            print("working", flush=True)
            time.sleep(0.5)
            Handler.working = 0
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
