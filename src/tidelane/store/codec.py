"""Records as JSON. A spec is stored as its author wrote it."""

from collections.abc import Callable, Iterable
from types import UnionType
from typing import Any, Generic, TypeVar, get_args

import msgspec

from tidelane.model.changes import Change
from tidelane.model.data import Copy
from tidelane.model.errors import Refused
from tidelane.model.fleet import Machine
from tidelane.model.records import (
    AdmissionHold,
    Allocation,
    Declaration,
    JobArray,
    Node,
    Notification,
    Record,
    Usage,
    Workload,
)
from tidelane.model.reservations import AdvanceReservation
from tidelane.model.specs.base import Spec
from tidelane.model.specs.parsing import parse_spec
from tidelane.store.database import Damaged

T = TypeVar("T")
Stored = (
    Node
    | Workload
    | JobArray
    | Allocation
    | Declaration
    | AdmissionHold
    | Usage
    | Machine
    | Notification
    | AdvanceReservation
    | Copy
)


class Batch(msgspec.Struct, omit_defaults=True):
    """One commit's changes, or a slice of a snapshot."""

    put: list[Stored] = []
    dropped: list[tuple[str, str]] = []
    """The kind and id of each."""


Key = tuple[str, str]
"""A record's kind and id."""

_TAGS = {kind: str(kind.__struct_config__.tag) for kind in get_args(Stored)}


def key_of(record: Record) -> Key:
    return _TAGS[type(record)], record.id


def latest_of(changes: Iterable[Change]) -> dict[Key, Any]:
    """What has become of each record: its last version, or None if it was dropped."""
    return {key_of(change.record): change.after for change in changes}


def batch_of(latest: dict[Key, Any]) -> Batch:
    return Batch(
        [record for record in latest.values() if record],
        [key for key, record in latest.items() if record is None],
    )


def _json_of(value: object) -> bytes:
    if isinstance(value, Spec):
        return value.as_json
    raise TypeError(f"cannot store a {type(value).__name__}")


encode = msgspec.json.Encoder(enc_hook=lambda spec: msgspec.Raw(_json_of(spec))).encode


def batch_encoder() -> Callable[[object], bytes]:
    """For one batch, or its records in order. A spec that comes again is written as a number."""
    numbers: dict[bytes, int] = {}

    def spec_out(value: object) -> object:
        text = _json_of(value)
        if (number := numbers.get(text)) is not None:
            return number
        numbers[text] = len(numbers)
        return msgspec.Raw(text)

    return msgspec.json.Encoder(enc_hook=spec_out).encode


def decode_batch(data: bytes) -> Batch:
    specs: dict[int, Spec] = {}

    def spec_in(value: object) -> Spec:
        if isinstance(value, int) and value in specs:
            return specs[value]
        return specs.setdefault(len(specs), parse_spec(value))

    return Decoder(Batch, spec_in)(data)


class Decoder(Generic[T]):
    def __init__(
        self, kind: type[T] | UnionType, spec_in: Callable[[Any], Spec] = parse_spec
    ) -> None:
        self._decoder: msgspec.json.Decoder[T] = msgspec.json.Decoder(
            kind, dec_hook=lambda _, value: spec_in(value)
        )

    def __call__(self, data: bytes) -> T:
        try:
            return self._decoder.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, TypeError, Refused) as error:
            raise Damaged(str(error)) from None
