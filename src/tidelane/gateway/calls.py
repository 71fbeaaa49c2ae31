"""What a request means: whose it is, which service takes it, and what it has used.

Nothing here touches a socket, so the gateway's own proxy and the endpoint picker share it. A
transport goes through a `Call` in this order: `begin`, `take_body`, `answered`, `finish`.
"""

import random
import re
import time
from collections.abc import Mapping
from http import HTTPStatus
from math import ceil
from pathlib import Path
from typing import Protocol
from urllib.parse import parse_qs, unquote

from msgspec import Raw

from tidelane.gateway import models, probes
from tidelane.gateway.access_log import AccessLog, Entry
from tidelane.gateway.directory import ANONYMOUS, Directory
from tidelane.gateway.rate_limits import RateLimits
from tidelane.gateway.replies import CHALLENGE, Refusal, Reply, json_reply, key_needed, preflight
from tidelane.gateway.request_body import BYTES_PER_TOKEN, FormBody, JsonBody, NotJson
from tidelane.gateway.token_meter import Meter, StreamMeter
from tidelane.gateway.usage import Account, Send, TokenCount, UsageReporter
from tidelane.model.identity import bearer_token
from tidelane.model.protocol import PROBE_HEADER, Endpoint, Message, Route, Routes, Spending

CALLER_HUNG_UP = 499
"""The status that nginx logs for it."""
MAX_UNDECLARED_MODELS = 32
"""Of one service. Callers choose these names, so the rest are counted together."""

_INFERENCE = re.compile(r"/(completions|responses|messages|embeddings|rerank|score)/?$")
_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_PROBE_HEADER = PROBE_HEADER.lower()
_CORS = {"Access-Control-Allow-Origin": "*", "Access-Control-Expose-Headers": "*"}


class Headers(Protocol):
    def get(self, lower_case_name: str, /) -> str | None: ...


class Calls:
    """What the requests of one process share."""

    def __init__(self, access_log: Path | None = None) -> None:
        self.directory: Directory | None = None
        self.limits = RateLimits()
        self.usage = UsageReporter(self.limits)
        self.access_log = AccessLog(access_log) if access_log else None
        self._undeclared_models: dict[str, set[str]] = {}

    def reroute(self, routes: Routes) -> None:
        self.directory = Directory(routes, self.directory)
        self.limits.set_keys(routes.keys)
        for prefix in self._undeclared_models.keys() - self.directory.by_prefix.keys():
            del self._undeclared_models[prefix]

    def begin(self, method: str, raw_path: str, headers: Headers, remote: str) -> "Call":
        return Call(self, method, raw_path, headers, remote)

    def heard(self, message: Message) -> None:
        self.usage.heard(message)

    async def talk(self, send: Send) -> None:
        await self.usage.talk(send)

    async def flush(self) -> None:
        """Before the process ends. It waits for the server, so give it a time-out."""
        if self.access_log:
            self.access_log.flush()
        await self.usage.flush()

    def counted_as(self, route: Route, model: str) -> str:
        if not model or model in route.models or model in route.models.values():
            return model
        seen = self._undeclared_models.setdefault(route.prefix, set())
        if len(seen) < MAX_UNDECLARED_MODELS and len(model) <= 256 and model.isprintable():
            seen.add(model)
        return model if model in seen else "(other)"


class Call:
    route: Route
    """Known after `take_body`, unless there is a `reply`."""

    def __init__(
        self, calls: Calls, method: str, raw_path: str, headers: Headers, remote: str
    ) -> None:
        self._calls, self._method, self._headers, self._remote = calls, method, headers, remote
        self._began_s = time.monotonic()
        self._path, _, self._query = raw_path.partition("?")
        given_id = headers.get("x-request-id") or ""
        self.id = given_id if _REQUEST_ID.fullmatch(given_id) else random.randbytes(16).hex()
        self.reply: Reply | None = None
        """If it is set, send it and go no further."""
        self.target, self.body = raw_path, b""
        """The path with its query, and the body, as the replica gets them."""
        self.request_headers: dict[str, str | None] = {"x-request-id": self.id, _PROBE_HEADER: None}
        """To set on the way to the replica. None removes one."""
        self.response_headers = {"X-Request-Id": self.id}
        self.probe: Endpoint | None = None
        """For a health check or a scrape: where to send it, without a slot and as no demand."""
        self.at_v1 = self._path == "/v1" or self._path.startswith("/v1/")
        self.caller, self._service, self._model, self._status = ANONYMOUS, "", "", CALLER_HUNG_UP
        self._json: JsonBody | None = None
        self._meter: Meter | None = None
        self._metered = self._hide_usage = self._unreadable = False
        self._estimated_input: int | None = None
        try:
            self._read_head()
        except Refusal as refusal:
            self._refuse(refusal)

    @property
    def fields(self) -> Mapping[str, Raw]:
        """The top level of an inference request's JSON."""
        return self._json.fields if self._json else {}

    @property
    def is_repeatable(self) -> bool:
        """Whether a second replica may be given it, after the first has dropped it."""
        return self.at_v1 and _INFERENCE.search(self._path) is not None

    def take_body(self, body: bytes) -> None:
        self.body = body
        try:
            if self.at_v1:
                self._route_by_model()
            elif self._method == "POST":
                self._read_body_for_service()
            self._charge_request()
        except Refusal as refusal:
            self._refuse(refusal)

    def failure(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> Reply:
        """The transport's own error, in the shape that this URL's errors have."""
        return self._refuse(Refusal(status, HTTPStatus(status).name.lower(), message, headers))

    def answered(self, status: int, content_type: str) -> Meter | None:
        """The replica's answer has begun. Its body goes through the meter, if there is one."""
        self._status = status
        if self._metered and 200 <= status < 300:
            if content_type.startswith("text/event-stream"):
                self._meter = StreamMeter(self._hide_usage)
            elif content_type.startswith("application/json"):
                self._meter = Meter()
            if self._json and _INFERENCE.search(unquote(self._path)):
                self._estimated_input = self._json.estimated_tokens()
            elif self._unreadable and isinstance(self._meter, StreamMeter):
                self._estimated_input = len(self.body) // BYTES_PER_TOKEN
        self.body, self._json = b"", None  # A stream may last far longer than it needs its prompt.
        return self._meter

    def abandoned(self) -> None:
        """The caller left while a replica had the request, and before its answer began."""
        if self._json and _INFERENCE.search(unquote(self._path)):
            self._estimated_input = self._json.estimated_tokens()

    def finish(self) -> None:
        """Call it once, however the request has ended."""
        calls, (user, key, digest, _) = self._calls, self.caller
        key_name, tokens = key.name if key else "", self._tokens()
        if tokens:
            self._model = calls.counted_as(self.route, self._model)
            calls.usage.count(Account(user, key_name, self._service, self._model), tokens)
            calls.usage.spend(digest, Spending(tokens=tokens.input_tokens + tokens.output_tokens))
        if calls.access_log:
            duration_s = time.monotonic() - self._began_s
            entry = Entry(
                time=round(time.time() - duration_s, 3),
                request_id=self.id,
                remote=self._remote,
                method=self._method,
                path=self._path[:256].encode(errors="replace").decode(),
                status=self._status,
                duration_s=round(duration_s, 6),
                user=user,
                key=key_name,
                service=self._service,
                model=self._model if tokens or self.at_v1 else "",
            )
            if tokens:
                entry.input_tokens, entry.output_tokens, entry.estimated = tokens
            calls.access_log.add(entry)

    def _read_head(self) -> None:
        if (directory := self._calls.directory) is None:
            raise Refusal(503, "not_ready", "the gateway has not yet heard from the server.")
        self._identify(directory)
        _, owner, name, below = (*self._path.split("/", 3), "", "", "")[:4]
        route = directory.by_prefix.get(unquote(f"/{owner}/{name}"))
        # A user who is called "v1" keeps their URLs, but never at the cost of a model's traffic.
        if route and not (self.at_v1 and directory.by_model):
            self.at_v1 = False
            self.target = f"/{below}{self.target[len(self._path) :]}"
            self.request_headers["x-forwarded-prefix"] = f"/{owner}/{name}"
            self._begin_at_service(route, f"/{below}")
        elif self.at_v1:
            self.request_headers["x-forwarded-prefix"] = None
            self._begin_at_v1(directory)
        else:
            message = 'no service is at this path. "tidelane ps" shows their URLs.'
            raise Refusal(404, "not_found", message)

    def _identify(self, directory: Directory) -> None:
        """Whoever calls another's service must not hand it their key, even if it asks for none."""
        bearer = bearer_token(self._headers.get("authorization") or "")
        api_key = (self._headers.get("x-api-key") or "").strip()
        for header, credential in (("authorization", bearer), ("x-api-key", api_key)):
            if credential:
                caller = directory.identify(credential)
                if caller is not ANONYMOUS:
                    self.request_headers[header] = None
                if not self.caller.digest:
                    self.caller = caller

    def _begin_at_service(self, route: Route, path: str) -> None:
        self.route, self._service = route, route.prefix[1:]
        # An open service may rely on its network for safety, so it decides on CORS by itself.
        if route.auth and self._allow_cross_origin():
            return
        if not self.caller.may_call(route):
            if self.caller.key:
                raise Refusal(403, "forbidden", "this key does not open this service.")
            message = 'this service needs a Tidelane token. Send "Authorization: Bearer TOKEN".'
            raise Refusal(401, "invalid_api_key", message, CHALLENGE)
        if self._method not in ("GET", "HEAD"):
            return
        if path == probes.TARGETS_PATH:
            self._answer(json_reply(200, probes.targets(route, self._headers.get("host") or "")))
        elif probes.is_probe(route, path):
            self.probe = probes.endpoint_for(route, self._query)
            self.request_headers[_PROBE_HEADER] = "1"

    def _begin_at_v1(self, directory: Directory) -> None:
        if self._allow_cross_origin():
            return
        models.check_may_enter(directory, self.caller)
        path = unquote(self._path).rstrip("/")
        if self._method in ("GET", "HEAD") and f"{path}/".startswith(f"{models.PATH}/"):
            self._answer(models.describe(directory, self.caller, path[len(models.PATH) + 1 :]))

    def _allow_cross_origin(self) -> bool:
        """Returns whether this was a browser's preflight, which is then answered."""
        if not self._headers.get("origin"):
            return False
        if self._method == "OPTIONS" and self._headers.get("access-control-request-method"):
            self._answer(preflight(self._headers.get("access-control-request-headers") or ""))
            return True
        self.response_headers |= _CORS
        return False

    def _route_by_model(self) -> None:
        body: JsonBody | FormBody | None = None
        if (self._headers.get("content-type") or "").startswith("multipart/form-data"):
            body = FormBody(self.body)
        elif self.body or self._method == "POST":
            try:
                body = self._json = JsonBody(self.body)
            except NotJson as error:
                message = f'the body is not a JSON object ({error}). Send one that has a "model".'
                raise Refusal(400, "invalid_json", message) from None
        name = body.model if body else parse_qs(self._query).get("model", [""])[0]
        if not name:
            message = 'the request names no "model". GET /v1/models lists those that you may use.'
            raise Refusal(400 if body else 404, "missing_model", message)
        assert self._calls.directory
        self.route = models.route_of(self._calls.directory, self.caller, name)
        self._service, self._model = self.route.prefix[1:], self.route.models[name]
        if not self.caller.digest:
            for header in _CORS:
                self.response_headers.pop(header, None)
        if body:
            if self._model != name:
                body.rename_model(self._model)
            self._start_metering()
            self.body = body.encoded()

    def _read_body_for_service(self) -> None:
        """A service's own URL takes any body. One that is not understood passes as it is."""
        if _INFERENCE.search(unquote(self._path)):
            try:
                body = JsonBody(self.body)
            except NotJson:
                self._unreadable = True  # A model server may take it still, as Python's take NaN.
            else:
                if self.route.models or body.is_for_a_model:
                    self._json, self._model = body, body.model
                    self._start_metering()
                    self.body = body.encoded()
        if self.caller.key and not self._metered:
            self._start_metering()

    def _start_metering(self) -> None:
        self._metered = True
        self.request_headers["accept-encoding"] = None
        if self._json and unquote(self._path).rstrip("/").endswith("/completions"):
            self._hide_usage = self._json.ask_for_usage()

    def _charge_request(self) -> None:
        digest = self.caller.digest
        if not self.caller.key:
            return
        if digest not in self._calls.limits.keys:  # It was revoked while its body came.
            raise key_needed()
        if exceeded := self._calls.limits.exceeded(digest):
            wait_s = ceil(exceeded.retry_after_s)
            message = (
                f"this key is above its limit of {exceeded.limit} {exceeded.unit} a minute. "
                f"Try again in {wait_s} s."
            )
            raise Refusal(429, "rate_limit_exceeded", message, {"Retry-After": str(wait_s)})
        self._calls.usage.spend(digest, Spending(requests=1))

    def _tokens(self) -> TokenCount | None:
        """None if the request was refused or failed."""
        if not (self._metered and (200 <= self._status < 300 or self._estimated_input)):
            return None
        meter = self._meter or Meter()
        if self._estimated_input is None:
            return TokenCount(meter.input_tokens or 0, meter.output_tokens or 0, estimated=False)
        uncounted = meter.uncounted_output()
        return TokenCount(
            self._estimated_input if meter.input_tokens is None else meter.input_tokens,
            (meter.output_tokens or 0) + uncounted,
            estimated=meter.input_tokens is None or uncounted > 0,
        )

    def _refuse(self, refusal: Refusal) -> Reply:
        return self._answer(refusal.in_openai_shape() if self.at_v1 else refusal.plain())

    def _answer(self, reply: Reply) -> Reply:
        reply.headers.update(self.response_headers)
        self.reply, self._status = reply, reply.status
        return reply
