"""What the gateway answers by itself."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

CHALLENGE = {"WWW-Authenticate": "Bearer"}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes = b""


class Refusal(Exception):
    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        self.status, self.code, self.message, self.headers = status, code, message, headers or {}

    def plain(self) -> Reply:
        """As at a service's own URL."""
        return json_reply(self.status, {"error": self.message}, self.headers)

    def in_openai_shape(self) -> Reply:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {
            "message": self.message,
            "type": _ERROR_TYPES.get(self.status, usual),
            "param": "model" if self.code in ("model_not_found", "missing_model") else None,
            "code": self.code,
        }
        return json_reply(self.status, {"error": error}, self.headers)


def key_needed() -> Refusal:
    message = (
        "the key is missing, unknown, expired or revoked. "
        'Send a valid one as "Authorization: Bearer KEY".'
    )
    return Refusal(401, "invalid_api_key", message, CHALLENGE)


def json_reply(status: int, content: object, headers: Mapping[str, str] | None = None) -> Reply:
    all_headers = {"Content-Type": "application/json; charset=utf-8", **(headers or {})}
    return Reply(status, all_headers, msgspec.json.encode(content))


def preflight(asked_headers: str) -> Reply:
    """Any page may call: a key is sent by the page itself, and never by the browser unasked."""
    headers = {
        "Access-Control-Allow-Origin": "*",
        "Access-Control-Allow-Methods": "GET, HEAD, POST, PUT, PATCH, DELETE",
        "Access-Control-Max-Age": "7200",
    }
    if asked_headers.isascii() and asked_headers.isprintable() and asked_headers:
        headers["Access-Control-Allow-Headers"] = asked_headers
    return Reply(204, headers)
