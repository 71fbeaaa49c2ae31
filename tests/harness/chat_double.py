"""A replica that answers every POST as a chat completion. Each word is one token."""

import json
import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.begin("text/plain")
        self.wfile.write(f"pid {os.getpid()}\n".encode())

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if asked.get("hang_up"):
            self.close_connection = True
            return
        words = sum(len(message["content"].split()) for message in asked["messages"])
        usage = {"prompt_tokens": words, "completion_tokens": asked["max_tokens"]}
        if not asked.get("stream"):
            self.begin("application/json")
            answer = {"model": asked["model"], "headers": dict(self.headers), "usage": usage}
            self.wfile.write(json.dumps(answer).encode())
            return
        self.begin("text/event-stream")
        for _ in range(asked["max_tokens"]):
            self.event(json.dumps({"choices": [{"delta": {"content": " word"}}]}))
            time.sleep(0.01)
        if asked.get("stream_options", {}).get("include_usage"):
            self.event(json.dumps({"choices": [], "usage": usage}))
        self.event("[DONE]")

    def begin(self, content_type):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def event(self, data):
        self.wfile.write(f"data: {data}\n\n".encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
