"""The body of an inference request: which model it names, and the few changes made to it."""

import re

import msgspec
from msgspec import Raw

BYTES_PER_TOKEN = 4
"""For estimates, where a server gave no count."""

_PROMPT_FIELDS = ("messages", "prompt", "input", "system", "instructions", "tools")
_INLINE_MEDIA = re.compile(rb';base64,[^"]*|"data": ?"[^"]*')
_FORM_MODEL = re.compile(rb'; name="model"\r\n(?:[^\r\n]{1,200}\r\n){0,4}\r\n([^\r\n]{0,1024})\r\n')

_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class NotJson(ValueError):
    pass


class JsonBody:
    """Only the top level is decoded, so what is not changed reaches the replica as it was."""

    def __init__(self, data: bytes) -> None:
        try:
            self.fields = _decode_object(data)
            model = msgspec.json.decode(self.fields.get("model", b"null"))
        except _UNREADABLE as error:
            raise NotJson(str(error)) from None
        self.model = model if isinstance(model, str) else ""
        self._data: bytes | None = data

    @property
    def is_for_a_model(self) -> bool:
        return bool(self.model) or not self.fields.keys().isdisjoint(_PROMPT_FIELDS)

    def encoded(self) -> bytes:
        return self._data or msgspec.json.encode(self.fields)

    def rename_model(self, model: str) -> None:
        self._set("model", model)

    def ask_for_usage(self) -> bool:
        """A stream of completions has counts only on request. Returns whether that was added."""
        if bytes(self.fields.get("stream", b"")) != b"true":
            return False
        written = bytes(self.fields.get("stream_options", b"null"))
        try:
            options = {} if written == b"null" else _decode_object(written)
        except _UNREADABLE:
            return False
        if bytes(options.get("include_usage", b"")) == b"true":
            return False
        self._set("stream_options", {**options, "include_usage": True})
        return True

    def estimated_tokens(self) -> int:
        prompt = b"".join(self.fields.get(name, b"") for name in _PROMPT_FIELDS)
        if b"base64" in prompt or b'"data"' in prompt:
            prompt = _INLINE_MEDIA.sub(b"", prompt)
        return len(prompt) // BYTES_PER_TOKEN

    def _set(self, field: str, value: object) -> None:
        self.fields[field], self._data = Raw(msgspec.json.encode(value)), None


class FormBody:
    """`multipart/form-data`, as the routes for audio and images take it."""

    def __init__(self, data: bytes) -> None:
        self._data, self._field = data, _FORM_MODEL.search(data)
        self.model = self._field[1].decode(errors="replace") if self._field else ""

    def encoded(self) -> bytes:
        return self._data

    def rename_model(self, model: str) -> None:
        assert self._field
        start, end = self._field.span(1)
        self._data = self._data[:start] + model.encode() + self._data[end:]
