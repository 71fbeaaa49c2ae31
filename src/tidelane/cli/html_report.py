"""`simulate --html`: all three modes, as one file."""

import sys
from collections.abc import Sequence
from pathlib import Path

from tidelane.cli.output import plain
from tidelane.cli.simulating import run_modes
from tidelane.model.errors import Problem, Refused
from tidelane.sim.modes import Mode
from tidelane.sim.results import Result
from tidelane.sim.scenario import Scenario
from tidelane.web.report import render


def run_report(scenario: Scenario, files: Sequence[Path], path: Path) -> list[Result]:
    if path.exists() and any(path.samefile(file) for file in files if file.exists()):
        raise Refused(Problem("it is part of the scenario. Name another file.", place=str(path)))
    if path.is_file() and path.suffix.lower() not in (".html", ".htm"):
        # As in "simulate --html cluster.yaml chat.yaml", where it was taken for a flag.
        message = '"--html" would replace it. Give the report a name, as in "--html report.html".'
        raise Refused(Problem(message, place=str(path)))
    _write(path, "a", "")  # Better to fail before the runs than after them.
    results = run_modes(scenario, list(Mode), None)
    _write(path, "w", render(scenario, results, [file.name for file in files]))
    print(f"Wrote {plain(path)}.", file=sys.stderr)
    return results


def _write(path: Path, mode: str, text: str) -> None:
    try:
        with path.open(mode, encoding="utf-8", errors="replace") as file:
            file.write(text)
    except OSError as error:
        message = f"cannot write it: {(error.strerror or '').lower()}."
        raise Refused(Problem(message, place=str(path))) from None
