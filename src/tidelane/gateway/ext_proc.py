"""Envoy's external processing protocol, with both bodies in full duplex: one HTTP exchange.

In that mode Envoy sends a body without waiting for replies, and passes on only what it is sent
back. The reply to the headers may wait for the body, but must go out before it.
"""

from collections.abc import AsyncIterator, Mapping
from typing import Any, Literal

import grpc
from envoy.config.core.v3.base_pb2 import HeaderValueOption
from envoy.extensions.filters.http.ext_proc.v3.processing_mode_pb2 import ProcessingMode
from envoy.service.ext_proc.v3.external_processor_pb2 import HeaderMutation, ProcessingResponse

from tidelane.gateway.messages import Headers
from tidelane.gateway.replies import Reply

DESTINATION = "x-gateway-destination-endpoint"
MAX_PIECE_BYTES = 60_000
"""Envoy asks for pieces below 64 KiB."""

Side = Literal["request", "response"]
Changes = Mapping[str, str | None]


class Ended(Exception):
    """Envoy has ended the exchange, as when its caller hangs up."""


class Exchange:
    def __init__(self, context: Any) -> None:
        self._context = context
        self.full_duplex = True
        self.subset: list[str] | None = None
        """The only addresses that the proxy will accept, if it has named them."""
        self.has_body: dict[Side, bool] = {}
        self._has_trailers: dict[Side, bool] = {}

    async def read_headers(self, side: Side) -> Headers:
        message = await self.read(f"{side}_headers")
        if message.HasField("protocol_config"):
            config = message.protocol_config
            modes = {config.request_body_mode, config.response_body_mode}
            self.full_duplex = modes == {ProcessingMode.FULL_DUPLEX_STREAMED}
        hint = message.metadata_context.filter_metadata.get("envoy.lb.subset_hint")
        if hint and f"{DESTINATION}-subset" in hint:
            self.subset = list(hint[f"{DESTINATION}-subset"])
        head = getattr(message, f"{side}_headers")
        self.has_body[side] = not head.end_of_stream
        fields = head.headers.headers
        return Headers((f.key, f.raw_value.decode("latin-1") or f.value) for f in fields)

    async def read_body(self, side: Side) -> AsyncIterator[bytes]:
        more = self.has_body[side]
        while more:
            message = await self.read(f"{side}_body", f"{side}_trailers")
            self._has_trailers[side] = message.HasField(f"{side}_trailers")
            piece = getattr(message, f"{side}_body")
            more = not (self._has_trailers[side] or piece.end_of_stream)
            if piece.body:
                yield piece.body

    async def read(self, *kinds: str) -> Any:
        message = await self._context.read()
        if message is grpc.aio.EOF or message.WhichOneof("request") not in kinds:
            raise Ended
        return message

    async def send_headers(self, side: Side, changes: Changes, destination: str = "") -> None:
        response = ProcessingResponse()
        common = getattr(response, f"{side}_headers").response
        if destination:
            changes = {**changes, DESTINATION: destination}
            response.dynamic_metadata.update({"envoy.lb": {DESTINATION: destination}})
        common.header_mutation.CopyFrom(_mutation(changes))
        await self._context.write(response)

    async def send_body(self, side: Side, data: bytes) -> None:
        for start in range(0, len(data), MAX_PIECE_BYTES):
            await self._send_piece(side, body=data[start : start + MAX_PIECE_BYTES])

    async def send_end(self, side: Side) -> None:
        if self._has_trailers.get(side):
            await self._context.write(ProcessingResponse(**{f"{side}_trailers": {}}))
        elif self.has_body[side]:
            await self._send_piece(side, end_of_stream=True)

    async def send_reply(self, reply: Reply) -> None:
        """Envoy answers the caller with this, and no replica is asked."""
        fields = {"status": {"code": reply.status}, "headers": _mutation(reply.headers)}
        immediate = fields | {"body": reply.body}
        await self._context.write(ProcessingResponse(immediate_response=immediate))

    async def abort(self, reason: str) -> None:
        await self._context.abort(grpc.StatusCode.UNAVAILABLE, reason)

    async def _send_piece(self, side: Side, **piece: bytes | bool) -> None:
        mutation = {"response": {"body_mutation": {"streamed_response": piece}}}
        await self._context.write(ProcessingResponse(**{f"{side}_body": mutation}))


def _mutation(changes: Changes) -> Any:
    """Overwrites, so that a caller cannot choose a header's value by sending it first."""
    mutation = HeaderMutation()
    for name, value in changes.items():
        if value is None:
            mutation.remove_headers.append(name.lower())
        else:
            mutation.set_headers.add(
                header={"key": name.lower(), "raw_value": value.encode("latin-1")},
                append_action=HeaderValueOption.OVERWRITE_IF_EXISTS_OR_ADD,
            )
    return mutation
