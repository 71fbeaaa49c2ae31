"""Field types that read what people write and write it back the same way."""

import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
)

from tidelane.model import units
from tidelane.model.amounts import Gpus, Span

MAX_TEXT = 128 * 1024 - 1  # Linux refuses a longer argument or variable.


class Section(BaseModel):
    """A mapping in a spec file. Unknown fields are errors, since they are usually typos."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


def _as_text(value: object) -> str:
    # YAML reads `DEBUG: 1` as a number and `FAST: true` as a boolean; their author meant text.
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float):
        raise ValueError("expected a single value. Put it in quotes if it is meant as text.")
    text = str(value)
    if len(text.encode(errors="replace")) > MAX_TEXT:
        raise ValueError("it is longer than the limit of 128KiB. Put it in a file.")
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError("it holds a NUL or a broken character. Remove that.")
    return text


def _reads(parse: Callable[[str], object]) -> PlainValidator:
    return PlainValidator(lambda value: parse(_as_text(value)))


def _looks_like(*examples: object) -> WithJsonSchema:
    return WithJsonSchema({"type": ["string", "number"], "examples": list(examples)})


def check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.@+-]{0,127}", name):
        raise ValueError(
            f"{name[:140]!r} is not a name. Use up to 128 letters, digits and . _ - + @, "
            "starting with a letter or digit."
        )
    return name


def _check_variable(name: str) -> str:
    if not name or "=" in name:
        raise ValueError(f'{name!r} cannot name a variable. Write "NAME: value".')
    return name


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _as_command(value: object) -> str | tuple[str, ...]:
    command = tuple(map(_as_text, value)) if isinstance(value, list | tuple) else _as_text(value)
    if not "".join(command).strip():
        raise ValueError("it is empty. Give a shell line or a list of arguments.")
    return command


Text = Annotated[str, BeforeValidator(_as_text)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(as_list)]
Name = Annotated[Text, AfterValidator(check_name)]
Variable = Annotated[Text, AfterValidator(_check_variable)]
Count = Annotated[int, Field(ge=0, le=10**9, strict=True)]
Command = Annotated[
    str | tuple[str, ...],
    PlainValidator(_as_command),
    PlainSerializer(lambda command: command if isinstance(command, str) else list(command)),
    WithJsonSchema({"type": ["string", "array"], "items": {"type": ["string", "number"]}}),
]
Nanoseconds = Annotated[
    int, _reads(units.parse_duration), PlainSerializer(units.format_duration), _looks_like("1h30m")
]
Mebibytes = Annotated[
    int, _reads(units.parse_size), PlainSerializer(units.format_size), _looks_like("64GiB")
]
Milli = Annotated[
    int, _reads(units.parse_milli), PlainSerializer(units.format_milli), _looks_like(16, 0.5)
]
GpuAmount = Annotated[
    Gpus, _reads(Gpus.parse), PlainSerializer(Gpus.written), _looks_like(8, 0.5, "H100|H200:8")
]
Range = Annotated[Span, _reads(Span.parse), PlainSerializer(Span.written), _looks_like(2, "1..8")]
