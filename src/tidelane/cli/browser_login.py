"""The command's part in a login through an identity provider. The server does the rest."""

import sys
import threading
import time
import webbrowser
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from tidelane.cli.output import plain
from tidelane.client.transport import Transport
from tidelane.host.listening import LOOPBACK
from tidelane.model.errors import Refused, TidelaneError
from tidelane.model.team_views import NewToken

PATIENCE_S = 600


def log_in(server: Transport, provider: str | None, browser: bool) -> NewToken:
    """Without a `browser` on this machine, the user carries the code over from another."""
    provider = provider or _only_provider(server)
    if browser:
        with _CallbackServer() as listener:
            attempt = _start(server, provider, listener.server_port)
            # It waits for some browsers to exit.
            threading.Thread(target=webbrowser.open, args=[attempt["url"]], daemon=True).start()
            code = listener.await_code(attempt["state"])
    else:
        attempt = _start(server, provider, "screen")
        print("Then paste the code that it shows: ", end="", file=sys.stderr, flush=True)
        code = sys.stdin.readline().strip()
    body = {"state": attempt["state"], "handle": attempt["handle"], "code": code}
    return server.call("POST", "/login/finish", NewToken, body=body)


def _only_provider(server: Transport) -> str:
    match server.call("GET", "/login", list[str]):
        case [only]:
            return only
        case []:
            raise Refused(
                f"{server.access.url} has no identity provider to log in with. Ask an admin for a "
                'token, and pipe it to "tidelane login --with-token".'
            )
        case several:
            raise Refused(f"--provider: choose one of {', '.join(several)}.")


def _start(server: Transport, provider: str, back_to: int | str) -> dict[str, str]:
    body = {"provider": provider, "back_to": back_to}
    attempt = server.call("POST", "/login/start", dict[str, str], body=body)
    if urlsplit(attempt["url"]).scheme not in ("http", "https"):
        raise TidelaneError(f"{server.access.url} named no web page to log in at.")
    print(f"Log in at {plain(attempt['url'])}", file=sys.stderr, flush=True)
    return attempt


class _CallbackServer(HTTPServer):
    timeout = 1

    def __init__(self) -> None:
        super().__init__((LOOPBACK, 0), _Callback)
        self.answer: dict[str, str] = {}

    def await_code(self, state: str) -> str:
        deadline_s = time.monotonic() + PATIENCE_S
        while self.answer.get("state") != state:
            if time.monotonic() > deadline_s:
                raise TidelaneError("no browser came back. If it runs elsewhere, add --no-browser.")
            self.handle_request()
        if error := self.answer.get("error"):
            raise TidelaneError(f"the identity provider refused: {error}")
        return self.answer.get("code", "")


class _Callback(BaseHTTPRequestHandler):
    server: _CallbackServer
    timeout = 2
    """A browser may open a connection in advance, and never use it."""

    def do_GET(self) -> None:
        self.server.answer = dict(parse_qsl(urlsplit(self.path).query))
        self.send_response(200)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        self.wfile.write(b"You can close this page, and go back to the terminal.\n")

    def log_message(self, *_: Any, **__: Any) -> None:
        pass
