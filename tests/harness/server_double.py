"""What the doubles for vLLM and SGLang share: plugins, a slow load, and an HTTP server."""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace

WEIGHTS_MIB = int(os.environ.get("WEIGHTS_MIB", 4096))
ACTIVATIONS_MIB = 700


def load_plugins(group, allow_list, modules):
    """`modules` are the parts of the real package that a plugin may import."""
    sys.modules.update({name: SimpleNamespace(**names) for name, names in modules.items()})
    for plugin in entry_points(group=group):
        if plugin.name in os.environ.get(allow_list, plugin.name).split(","):
            plugin.load()()


def load_weights(context):
    """It takes for as long as the file that LOADING names is there."""
    print(f"loading {os.getpid()}", flush=True)
    while "LOADING" in os.environ and Path(os.environ["LOADING"]).exists():
        time.sleep(0.02)
    context.allocate(WEIGHTS_MIB)


def serve(answer):
    """`answer` takes the method, path and body, and gives the status and what to send."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            given = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, value = answer(self.command, self.path, given)
            body = json.dumps(value).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
