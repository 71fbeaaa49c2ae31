"""Putting the plugin on a replica's Python path, reading its report and giving it the grant."""

import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from tidelane.agent.plugin import guest
from tidelane.model.protocol import Launch
from tidelane.model.servers import SLEEP_FLAGS

MAX_REPORT_BYTES = 16 << 10
MAX_WEIGHTS_MIB = 1 << 30
_NAME = "tidelane_plugin"
_ENTRY_POINTS = f"""\
[vllm.general_plugins]
tidelane = {_NAME}:register_vllm
[sglang.srt.plugins]
tidelane = {_NAME}:register_sglang
"""
_ALLOW_LISTS = ("VLLM_PLUGINS", "SGLANG_PLUGINS")


class Report(msgspec.Struct):
    missing_flags: list[str] | None = None
    """Those that it needs to sleep. None until a server has loaded the plugin."""
    weights_mib: int = 0
    """On one GPU."""
    refusal: str = ""


class Plugin:
    def __init__(self, control_folder: Path) -> None:
        self._folder = control_folder / "plugin"

    def install(self, launch: Launch, env: Mapping[str, str]) -> dict[str, str]:
        """Returns the variables that load it. No program but the two servers takes notice."""
        if not (launch.is_service and launch.devices):
            return {}
        in_image = bool(launch.spec.image)
        if in_image and not _names_a_server(launch):
            return {}  # It would hide the image's own PYTHONPATH for nothing.
        package = self._folder / f"{_NAME}-1.dist-info"
        package.mkdir(parents=True, exist_ok=True)
        (package / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: 1\n")
        (package / "entry_points.txt").write_text(_ENTRY_POINTS)
        shutil.copyfile(guest.__file__, self._folder / f"{_NAME}.py")
        for path in (self._folder, *self._folder.rglob("*")):
            path.chmod(0o755 if path.is_dir() else 0o644)
        (report := self._folder / guest.REPORT_FILE).touch()
        report.chmod(0o666)

        given = env if in_image else {**os.environ, **env}
        paths = filter(None, (given.get("PYTHONPATH"), str(self._folder)))
        allowed = {name: f"{given[name]},tidelane" for name in _ALLOW_LISTS if name in given}
        if given.get("SGLANG_PLUGINS") == "":
            del allowed["SGLANG_PLUGINS"]  # There, an empty list allows them all.
        return allowed | {"PYTHONPATH": os.pathsep.join(paths)}

    def report(self) -> Report:
        """The replica writes it, so it is bounded and what makes no sense is left out."""
        whole = Report()
        with suppress(OSError), (self._folder / guest.REPORT_FILE).open("rb") as file:
            for line in file.read(MAX_REPORT_BYTES).splitlines():
                with suppress(msgspec.DecodeError, UnicodeError):
                    part = msgspec.json.decode(line, type=Report)
                    if part.missing_flags is not None:
                        whole.missing_flags = part.missing_flags
                    if part.weights_mib < MAX_WEIGHTS_MIB:
                        whole.weights_mib = max(whole.weights_mib, part.weights_mib)
                    whole.refusal = whole.refusal or part.refusal
        return whole

    @property
    def awaits_grant(self) -> bool:
        return self._folder.exists() and not (self._folder / guest.GRANT_FILE).exists()

    def give(self, grant: guest.Grant) -> None:
        draft = self._folder / f"{guest.GRANT_FILE}.new"
        draft.write_text(json.dumps(grant))
        draft.chmod(0o644)
        draft.replace(self._folder / guest.GRANT_FILE)


def _names_a_server(launch: Launch) -> bool:
    words = " ".join([*launch.command, launch.spec.image or "", launch.spec.offload])
    return any(server in words for server in SLEEP_FLAGS)
