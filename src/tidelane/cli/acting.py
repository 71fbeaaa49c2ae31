"""Acting on named workloads, and showing what became of them."""

import sys
from collections.abc import Callable, Sequence

import typer

from tidelane.cli.output import plain, print_json
from tidelane.model.errors import TidelaneError
from tidelane.model.views import WorkloadView


def show(workload: WorkloadView, as_json: bool) -> None:
    for warning in workload.warnings:
        print(f"warning: {plain(warning)}", file=sys.stderr)
    if as_json:
        print_json(workload)
    else:
        because = f" ({workload.reason})" if workload.reason else ""
        print(plain(f"{workload.name}: {workload.state}{because}"))


def show_all(workloads: list[WorkloadView], as_json: bool) -> None:
    if as_json:
        print_json(workloads)
    else:
        for workload in workloads:
            show(workload, as_json=False)


def for_each(names: Sequence[str], action: Callable[[str], WorkloadView], as_json: bool) -> None:
    """Of several names, one that fails does not stop the rest, and JSON is a list."""
    if len(names) == 1:
        show(action(names[0]), as_json)
        return
    done = []
    for name in names:
        try:
            done.append(action(name))
        except TidelaneError as error:
            print(plain(f"tidelane: {name}: {error}"), file=sys.stderr)
    show_all(done, as_json)
    raise typer.Exit(int(len(done) < len(names)))
