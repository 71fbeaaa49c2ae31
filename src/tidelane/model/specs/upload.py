"""The fields of a workload whose code travels with it, and whose results come back."""

from typing import Annotated

from pydantic import AfterValidator, Field

from tidelane.model.specs.fields import Section, Texts

DIGEST = "^[0-9a-f]{64}$"


class UploadFields(Section):
    upload: bool | None = None
    """True always runs it in a copy of workdir. The default copies only to nodes that lack it."""
    snapshot: Annotated[str, Field(pattern=DIGEST)] | None = None
    """The SHA-256 of the uploaded workdir. Commands fill it in."""


def _check_inside(paths: tuple[str, ...]) -> tuple[str, ...]:
    for path in paths:
        if not path or path.startswith(("/", "~")) or ".." in path.split("/"):
            raise ValueError(f'"{path}" is not inside the workdir. Name a path below it.')
    return paths


OutputPaths = Annotated[Texts, AfterValidator(_check_inside)]
