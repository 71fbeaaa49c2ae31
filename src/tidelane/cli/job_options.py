"""Options that stand for the fields of a job."""

import re
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from tidelane.model.errors import Refused


def option(help_: str, *flags: str) -> Any:
    return typer.Option(*flags, help=help_, show_default=False)


Begin = Annotated[
    str | None, option("Its earliest start: now, a delay such as 2h, 22:00 or 2027-03-29T22:00.")
]


def begin_of(given: str) -> str:
    """A delay goes to the server as it is. A time is read by this machine's time zone."""
    from datetime import datetime

    from tidelane.formats.slurm_times import parse_start

    if not re.search("[-:]|^[a-z]", given.lower()):
        return given
    try:
        return parse_start(given, datetime.now())
    except ValueError as error:
        raise Refused(f"--begin: {error}") from None


def pairs_of(flag: str, given: Iterable[str]) -> dict[str, str]:
    pairs = {}
    for each in given:
        key, equals, value = each.partition("=")
        if not (key and equals):
            raise Refused(f"{flag}: {each[:40]!r} has no value. Write it like KEY=VALUE.")
        pairs[key] = value
    return pairs


def sweep_of(given: list[str]) -> dict[str, list[str]]:
    pairs = pairs_of("--sweep", given)
    if len(pairs) < len(given):
        raise Refused(
            "--sweep: a variable is given twice. List its values once, as in LR=0.1,0.01."
        )
    return {name: values.split(",") for name, values in pairs.items()}


def with_settings(spec: dict[str, Any], settings: Iterable[str]) -> dict[str, Any]:
    """Each is `FIELD=VALUE`, with the value as in a spec file."""
    from tidelane.formats.yaml_tree import read_trees

    spec = dict(spec)
    for field, text in pairs_of("--set", settings).items():
        spec[field] = next(read_trees(f"value: {text}", f"--set {field}")).data["value"]
    return spec
