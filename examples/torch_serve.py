"""A small model server in PyTorch: a transformer writes letters, on a GPU if there is one.

GET /generate?tokens=20 answers with JSON. It has no line for Tidelane: with `offload: torch` in
its spec it can sleep in host memory as it is.
"""

import json
import os
import string
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import torch
from torch import nn

LETTERS = string.ascii_lowercase + " "
MAX_TOKENS = 2000
DEVICE, WIDTH, LAYERS = ("cuda", 1024, 12) if torch.cuda.is_available() else ("cpu", 32, 2)

torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
body = nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)
MODEL = nn.Sequential(nn.Embedding(len(LETTERS), WIDTH), body, nn.Linear(WIDTH, len(LETTERS)))
MODEL.to(DEVICE).eval()


@torch.inference_mode()
def generate(tokens: int) -> str:
    written = [0]
    for _ in range(tokens):
        scores = MODEL(torch.tensor([written[-64:]], device=DEVICE))
        written.append(int(scores[0, -1].argmax()))
    return "".join(LETTERS[letter] for letter in written[1:])


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        url, began = urlsplit(self.path), time.time()
        wanted = parse_qs(url.query).get("tokens", ["20"])[0]
        if url.path == "/health":
            self.answer({"ready": True})
        elif url.path == "/generate":
            text = generate(min(int(wanted), MAX_TOKENS) if wanted.isdecimal() else 20)
            where = {"process": os.getpid(), "gpus": os.environ.get("CUDA_VISIBLE_DEVICES", "")}
            self.answer({"text": text, **where, "from": began, "to": time.time()})
        else:
            self.send_error(404)

    def answer(self, fields: dict[str, object]) -> None:
        data = json.dumps(fields).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_: object) -> None:
        pass


if __name__ == "__main__":
    generate(1)
    ThreadingHTTPServer(("127.0.0.1", int(os.environ.get("PORT", "8000"))), Handler).serve_forever()
