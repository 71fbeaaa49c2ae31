"""Spec files against the cluster: applying them, and seeing how they differ."""

from contextlib import suppress
from dataclasses import dataclass
from difflib import unified_diff
from pathlib import Path
from typing import Any

from tidelane.cli.connecting import transport
from tidelane.cli.uploading import with_snapshots
from tidelane.client.api import Client
from tidelane.formats.spec_files import located, read_specs, to_yaml
from tidelane.model.errors import NotFound, Refused
from tidelane.model.specs.pool import PoolSpec
from tidelane.model.views import Applied


@dataclass(frozen=True)
class Difference(Applied):
    before: dict[str, Any] | None = None
    after: dict[str, Any] | None = None

    def lines(self) -> list[str]:
        """The order of a file's fields means nothing, and both sides have the model's."""
        sides = (to_yaml([spec]).splitlines() if spec else [] for spec in (self.before, self.after))
        before, after = sides
        lines = unified_diff(before, after, lineterm="", n=0)
        return [f"{line[0]} {line[1:]}" for line in list(lines)[2:] if not line.startswith("@@")]


class Folder:
    def __init__(self, files: list[Path], send: bool) -> None:
        self._documents = read_specs(files)
        specs = [each.spec for each in self._documents]
        # The server does not know yet of a pool that comes in these same files.
        needed = any(isinstance(spec, PoolSpec) and not spec.shared_files for spec in specs) or None
        try:
            self._specs = with_snapshots([spec.written() for spec in specs], send, needed)
        except Refused as refusal:
            raise located(refusal, self._documents) from None

    def has(self, kind: str) -> bool:
        return any(spec["type"] == kind for spec in self._specs)

    def apply(self, **flags: bool) -> list[Applied]:
        try:
            return transport().call(
                "POST", "/apply", list[Applied], body={"specs": self._specs, **flags}
            )
        except Refused as refusal:
            raise located(refusal, self._documents) from None

    def differences(self, prune: bool) -> list[Difference]:
        client, found = Client(), []
        for place, result in enumerate(self.apply(dry_run=True, replace=True, prune=prune)):
            if result.action == "unchanged":
                continue
            before, after = None, self._specs[place] if place < len(self._specs) else None
            if result.action != "created":
                with suppress(NotFound):
                    [before] = client.specs(result.type, result.name)
            if before and after and not after.get("upload"):
                before, after = _without_snapshot(before), _without_snapshot(after)
            found.append(Difference(**vars(result), before=before, after=after))
        return found


def _without_snapshot(spec: dict[str, Any]) -> dict[str, Any]:
    return {field: value for field, value in spec.items() if field != "snapshot"}
