"""Checking an installation, and hand-over on its GPU."""

import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from tidelane.cli.output import AsJson, plain, print_json

if TYPE_CHECKING:
    from tidelane.doctor.check import Result

commands = typer.Typer()

LIMIT_S = 465
"""Eight minutes, less the time to start and to end what is still running."""
_NAME_WIDTH = 20


@commands.command(rich_help_panel="Run a cluster")
def doctor(
    gpu: Annotated[
        bool,
        typer.Option(
            "--gpu", help="Run and time the hand-overs on an idle GPU, in at most eight minutes."
        ),
    ] = False,
    only: Annotated[
        list[str] | None, typer.Option(metavar="CHECK", help="Run only this check. Repeatable.")
    ] = None,
    record: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where results and logs go; else a temporary folder."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check the install, the server and the nodes or, with --gpu, hand-over on this machine."""
    from tidelane.doctor.catalog import select
    from tidelane.doctor.check import Status
    from tidelane.doctor.runner import Runner

    checks = select(gpu, only or ())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    progress = sys.stderr if as_json else sys.stdout
    with tempfile.TemporaryDirectory() as unkept:
        if not record and any(check.uses_gpu for check in checks):
            record = Path(tempfile.mkdtemp(prefix="tidelane-doctor-"))
        runner, results = Runner(record or Path(unkept), LIMIT_S), []
        if record:
            print(f"Recording results and logs in {plain(record)}", file=progress, flush=True)
        for result in runner.run(checks):
            results.append(result)
            show(result, progress)
    counts = Counter(result.status for result in results)
    summary = ", ".join(f"{counts[status]} {status}" for status in Status)
    if any(check.uses_gpu for check in checks):
        card = next((result.gpu for result in results if result.gpu), None)
        summary += f", on {card}" if card else ". Nothing ran on a GPU"
    print(f"\n{summary}.", file=progress)
    if as_json:
        print_json([{"name": r.name, "status": r.status, "detail": r.detail} for r in results])
    raise typer.Exit(1 if counts[Status.FAILED] else 0)


def show(result: "Result", file: TextIO) -> None:
    head = f"{result.status:9}{result.name:{_NAME_WIDTH}}"
    lines = map(plain, result.detail.splitlines())
    print(head + f"\n{' ' * len(head)}".join(lines), file=file, flush=True)
