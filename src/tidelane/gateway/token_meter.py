"""Reading token counts out of a model server's answer, as it passes.

The counts are the server's own, from the `usage` of OpenAI's and Anthropic's formats.
"""

import re
from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

MAX_HELD_BYTES = 16 << 20
"""Of a whole answer, or of one line of a stream. Longer ones pass unread."""

_HAS_COUNTS = b'_tokens"'
_DATA_LINE = re.compile(rb"^data:(.*)\n(?:\r?\n)?", re.MULTILINE)

_Count = Annotated[int, Meta(ge=0, le=10**9)] | None


class _Usage(Struct):
    prompt_tokens: _Count = None
    completion_tokens: _Count = None
    total_tokens: _Count = None
    input_tokens: _Count = None
    output_tokens: _Count = None
    cache_creation_input_tokens: _Count = None
    cache_read_input_tokens: _Count = None


class _Nested(Struct):
    usage: _Usage | None = None


class _Answer(Struct):
    usage: _Usage | None = None
    choices: list[msgspec.Raw] | None = None
    response: _Nested | str | None = None
    message: _Nested | str | None = None


_decode = msgspec.json.Decoder(_Answer).decode


class Meter:
    """For an answer that is one JSON document."""

    rewrites = False
    """Whether the bytes that come out may differ from those that went in."""

    def __init__(self) -> None:
        self.input_tokens: int | None = None
        self.output_tokens: int | None = None
        self.ended = False
        self._held = bytearray()
        self._size = 0

    def feed(self, piece: bytes) -> bytes:
        """Returns what to pass on."""
        self._size += len(piece)
        if self._size <= MAX_HELD_BYTES:
            self._held += piece
        return piece

    def flush(self) -> bytes:
        """Call it at the end of the answer. Returns what is still to pass on."""
        self.ended = True
        self._read(self._held)
        return b""

    def uncounted_output(self) -> int:
        """An estimate of the output that no count from the server covers."""
        return 0

    def _read(self, document: bytes | bytearray) -> _Answer | None:
        """None unless it has counts."""
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            answer = _decode(document)
            nested = answer.response or answer.message
            if usage := answer.usage or (nested.usage if isinstance(nested, _Nested) else None):
                self._note(usage)
                return answer
        return None

    def _note(self, usage: _Usage) -> None:
        if usage.prompt_tokens is not None:
            self.input_tokens = usage.prompt_tokens
            self.output_tokens = usage.completion_tokens or 0
        elif usage.input_tokens is not None:
            cached = (usage.cache_creation_input_tokens or 0) + (usage.cache_read_input_tokens or 0)
            self.input_tokens = usage.input_tokens + cached
        elif usage.total_tokens is not None:
            self.input_tokens = usage.total_tokens
        if usage.output_tokens is not None:
            self.output_tokens = usage.output_tokens


class StreamMeter(Meter):
    """For server-sent events. A piece without counts is only searched, and not parsed."""

    def __init__(self, hide_usage: bool) -> None:
        """With `hide_usage`, the chunk that has only counts is dropped: the caller did not ask."""
        super().__init__()
        self.rewrites = hide_usage
        self._events = 0
        """Since the last count."""

    def feed(self, piece: bytes) -> bytes:
        if not self._held and piece[-1:] == b"\n" and _HAS_COUNTS not in piece:
            self._events += piece.startswith(b"data:") + piece.count(b"\ndata:")
            return piece
        self._held += piece
        if len(self._held) > MAX_HELD_BYTES:
            whole = len(self._held)
        else:
            whole = self._held.rfind(b"\n", -len(piece)) + 1 if piece else 0
        lines = self._take(whole)
        return lines if self.rewrites else piece

    def flush(self) -> bytes:
        self.ended = True
        self._read(self._held.removeprefix(b"data:"))
        return bytes(self._held) if self.rewrites else b""

    def uncounted_output(self) -> int:
        """Model servers send about one event for each token."""
        if self.output_tokens is None:
            return self._events
        # The last count is followed by one closing event, such as "[DONE]".
        return 0 if self.ended else max(self._events - 1, 0)

    def _take(self, size: int) -> bytes:
        lines = bytes(self._held[:size])
        del self._held[:size]
        return _DATA_LINE.sub(self._on_event, lines)

    def _on_event(self, line: re.Match[bytes]) -> bytes:
        answer = self._read(line[1]) if _HAS_COUNTS in line[1] else None
        if answer is None:
            self._events += 1
            return line[0]
        self._events = 0
        return b"" if answer.choices == [] else line[0]
