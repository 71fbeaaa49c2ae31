"""Records as JSON. A spec is stored as its author wrote it."""

from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from tidelane.model.changes import Change
from tidelane.model.fleet import Machine
from tidelane.model.records import (
    AdmissionHold,
    Allocation,
    Declaration,
    Node,
    Record,
    Usage,
    Workload,
)
from tidelane.model.specs.base import Spec
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.states import ClosedBy

T = TypeVar("T")
Stored = Node | Workload | Allocation | Declaration | AdmissionHold | Usage | Machine

_CLOSED_IN_WORDS = {
    "not borrowed from its pool": ClosedBy.NOT_BORROWED,
    "going back to its pool": ClosedBy.RETURNING,
    "held back by its pool": ClosedBy.PROVIDER,
}


class Batch(msgspec.Struct, omit_defaults=True):
    """One commit's changes, or a whole snapshot."""

    put: list[Stored] = []
    dropped: list[tuple[str, str]] = []
    """The kind and id of each."""


def key_of(record: Record) -> tuple[str, str]:
    return str(record.__struct_config__.tag), record.id


def batch_of(changes: Iterable[Change]) -> Batch:
    """Only the last change to each record is kept."""
    last: dict[tuple[str, str], Any] = {key_of(change.record): change.after for change in changes}
    return Batch(
        [record for record in last.values() if record],
        [key for key, record in last.items() if record is None],
    )


def upgraded(record: Record) -> Record:
    """Fills in what a record of an earlier release says only in words."""
    if isinstance(record, Node) and record.closed and not record.closed_by:
        known = (by for words, by in _CLOSED_IN_WORDS.items() if record.closed.startswith(words))
        return replace(record, closed_by=next(known, ClosedBy.DRAIN))
    return record


def _spec_out(value: object) -> object:
    if isinstance(value, Spec):
        return msgspec.Raw(value.as_json)
    raise TypeError(f"cannot store a {type(value).__name__}")


def _spec_in(_: type, value: object) -> Spec:
    return parse_spec(value)


encode = msgspec.json.Encoder(enc_hook=_spec_out).encode


class Decoder(Generic[T]):
    def __init__(self, kind: type[T]) -> None:
        self._decoder = msgspec.json.Decoder(kind, dec_hook=_spec_in)

    def __call__(self, data: bytes) -> T:
        return self._decoder.decode(data)
