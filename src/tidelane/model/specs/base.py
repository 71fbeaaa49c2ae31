"""What every spec has: a type and a name."""

from functools import cached_property
from typing import Any, Self

import msgspec

from tidelane.model.specs.fields import Name, Section


class Spec(Section):
    type: str
    name: Name

    def check_runnable(self) -> None:
        """Raises `Refused` if it would do for a simulation but not for a live cluster."""

    def written(self) -> dict[str, Any]:
        """The fields that its author gave, in the form that a spec file takes."""
        given = self.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        return {"type": self.type, **given}

    @cached_property
    def as_json(self) -> bytes:
        """Kept, because a spec is stored again with each change to its workload."""
        return msgspec.json.encode(self.written())

    def __copy__(self) -> Self:
        copy = super().__copy__()
        vars(copy).pop("as_json", None)
        return copy
