"""Write the references for commands and specs from the code: `python docs/generate.py`."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import typer
from pydantic import BaseModel
from typer.main import get_command

from tidelane.cli.main import make_app
from tidelane.model.specs.descriptions import descriptions_of
from tidelane.model.specs.parsing import SPEC_TYPES
from tidelane.model.specs.pool_types import POOL_TYPES

FOLDER = Path(__file__).parent / "reference"
NOTE = "<!-- Written by `python docs/generate.py`. Change the code, not this page. -->"


def pages() -> dict[str, str]:
    texts = {"commands.md": _commands(), "specs.md": _specs()}
    return {name: "\n\n".join([NOTE, *filter(None, parts)]) + "\n" for name, parts in texts.items()}


def _commands() -> Iterator[str]:
    yield "# Commands"
    yield "Exit codes are 0 for done, 2 for refused input and 1 for any other failure."
    yield from _group(get_command(make_app()), "tidelane")


def _group(group: Any, path: str) -> Iterator[str]:
    for name, command in sorted(group.commands.items()):
        if command.hidden:
            continue
        if hasattr(command, "commands"):
            yield from _group(command, f"{path} {name}")
            continue
        context = typer.Context(command)
        records = filter(None, (each.get_help_record(context) for each in command.params))
        yield f"## {path} {name}"
        yield inspect.cleandoc(command.help or "")
        yield _table(["Takes", "Meaning"], [[_code(words), meaning] for words, meaning in records])


def _specs() -> Iterator[str]:
    yield "# Specs"
    yield "Every spec has a `type` and a `name`. [Files](../files.md) says how values are written."
    for name, spec in SPEC_TYPES.items():
        yield f"## {name}"
        yield inspect.cleandoc(spec.__doc__ or "")
        yield _table(["Field", "Default", "Meaning"], list(_fields(spec, "")))
        if name == "pool":
            yield from _providers(list(_fields(spec, "")))


def _providers(common: list[list[str]]) -> Iterator[str]:
    yield "Each provider adds fields of its own, and may have other defaults."
    for name, pool in POOL_TYPES.items():
        own = [row for row in _fields(pool, "") if row not in common and row[0] != "`provider`"]
        yield f"### provider: {name}"
        yield _table(["Field", "Default", "Meaning"], own)


def _fields(section: type[BaseModel], prefix: str) -> Iterator[list[str]]:
    defaults = section.model_construct().model_dump(mode="json", warnings=False)
    descriptions = descriptions_of(section)
    for name, field in ((f.alias or name, f) for name, f in section.model_fields.items()):
        if not prefix and name in ("type", "name"):
            continue
        default = "required" if field.is_required() else _code(defaults.get(name))
        kinds = list(_kinds(field.annotation))
        choices = ", ".join(_code(kind) for kind in kinds if isinstance(kind, str))
        meaning = f"{descriptions.get(name, '')} {choices and f'One of {choices}.'}"
        yield [_code(prefix + name), default, meaning]
        for kind in kinds:
            if inspect.isclass(kind) and issubclass(kind, BaseModel):
                yield from _fields(kind, f"{prefix}{name}.")


def _kinds(annotation: Any) -> Iterator[Any]:
    if not (inner := get_args(annotation)):
        yield annotation
    for each in inner:
        yield from _kinds(each)


def _code(value: object) -> str:
    if value in (None, "", [], {}, ()):
        return ""
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


def _table(head: list[str], rows: list[list[str]]) -> str:
    cells = [[re.sub(r"\s+", " ", cell).strip().replace("|", r"\|") for cell in r] for r in rows]
    lines = (f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *cells))
    return "\n".join(lines) if rows else ""


if __name__ == "__main__":
    for name, text in pages().items():
        (FOLDER / name).write_text(text)
