"""The fields of a workload whose code travels with it."""

from typing import Annotated

from pydantic import Field

from tidelane.model.specs.fields import Section

DIGEST = "^[0-9a-f]{64}$"


class UploadFields(Section):
    upload: bool | None = None
    """True always runs it in a copy of workdir. The default copies only to nodes that lack it."""
    snapshot: Annotated[str, Field(pattern=DIGEST)] | None = None
    """The SHA-256 of the uploaded workdir. Commands fill it in."""
