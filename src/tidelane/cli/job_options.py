"""Options that stand for the fields of a job."""

import re
from typing import Annotated, Any

import typer

from tidelane.model.errors import Refused


def option(help_: str) -> Any:
    return typer.Option(help=help_, show_default=False)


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
