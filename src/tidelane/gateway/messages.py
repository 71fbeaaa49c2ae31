"""HTTP messages as the gateway and the nodes' proxies hold them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from http import HTTPStatus

from multidict import CIMultiDict

Headers = CIMultiDict[str]

HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "te", "trailer"}
    | {"transfer-encoding", "upgrade", "expect"}
)
MAX_HEAD_BYTES = 64 << 10
LAST_CHUNK = b"0\r\n\r\n"
STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}" for status in HTTPStatus}


@dataclass(slots=True)
class Response:
    """An answer that the proxy gives itself."""

    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)


class Refusal(Exception):
    """Raised out of a handler, it is answered as `failure` would."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        self.status, self.message, self.headers = status, message, headers


def json_response(
    status: int, content: object, headers: Mapping[str, str] | None = None
) -> Response:
    described = {"Content-Type": "application/json; charset=utf-8", **(headers or {})}
    return Response(status, json.dumps(content).encode(), described)


def failure(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return json_response(status, {"error": message}, headers)


def encode_head(first_line: str, headers: Mapping[str, str]) -> bytes:
    head = "\r\n".join([first_line, *map(": ".join, headers.items()), "\r\n"])
    if not head.count("\n") == head.count("\r") == len(headers) + 2:
        raise ValueError("a header holds a line break")
    return head.encode("utf-8", "surrogateescape")


def encode_chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)
