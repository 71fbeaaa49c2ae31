"""A small model server: a recurrent network writes letters, in NumPy.

GET /generate?tokens=20 answers with JSON, and /stream with server-sent events. Its arithmetic is
brief, so each token also waits as it would for a GPU.
"""

import json
import os
import string
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import numpy as np

LETTERS = string.ascii_lowercase + " "
TOKEN_SECONDS = 0.005
MAX_TOKENS = 2000

random = np.random.default_rng(0)
EMBEDDING = random.normal(size=(len(LETTERS), 64))
RECURRENCE = random.normal(size=(64, 64)) / 8


def generate(tokens: int) -> Iterator[str]:
    state, letter = np.zeros(64), 0
    for _ in range(tokens):
        state = np.tanh(RECURRENCE @ state + EMBEDDING[letter])
        letter = int(np.argmax(EMBEDDING @ (RECURRENCE @ state)))
        time.sleep(TOKEN_SECONDS)
        yield LETTERS[letter]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        url, began = urlsplit(self.path), time.time()
        wanted = parse_qs(url.query).get("tokens", ["20"])[0]
        tokens = min(int(wanted), MAX_TOKENS) if wanted.isdecimal() else 20
        if url.path == "/health":
            self.answer({"ready": True})
        elif url.path == "/generate":
            text = "".join(generate(tokens))
            where = {"process": os.getpid(), "gpus": os.environ.get("CUDA_VISIBLE_DEVICES", "")}
            self.answer({"text": text, **where, "from": began, "to": time.time()})
        elif url.path == "/stream":
            self.stream(generate(tokens))
        else:
            self.send_error(404)

    def answer(self, fields: dict[str, object]) -> None:
        body = json.dumps(fields).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def stream(self, letters: Iterator[str]) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Connection", "close")
        self.end_headers()
        for letter in letters:
            self.wfile.write(f"data: {json.dumps(letter)}\n\n".encode())

    def log_message(self, *_: object) -> None:
        pass


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(os.environ.get("PORT", "8000"))), Handler).serve_forever()
