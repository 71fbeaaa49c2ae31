"""The command that shows data sets and their copies."""

from collections import Counter
from typing import Annotated

import typer

from tidelane.cli.connecting import transport
from tidelane.cli.output import AsJson, print_json, print_table
from tidelane.model.data_orders import CopyStage
from tidelane.model.data_views import CopyView, DatasetView
from tidelane.model.errors import NotFound, suggestion
from tidelane.model.units import format_size

commands = typer.Typer()


@commands.command(rich_help_panel="Teams")
def datasets(
    name: Annotated[str | None, typer.Argument(help="List the copies of this one.")] = None,
    as_json: AsJson = False,
) -> None:
    """List data sets and models, where they live, and the nodes that have copies."""
    every = transport().call("GET", "/datasets", list[DatasetView])
    found = [dataset for dataset in every if name in (None, dataset.name)]
    if name and not found:
        raise NotFound(f'there is no dataset "{name}". {suggestion(name, [d.name for d in every])}')
    if as_json:
        print_json(found)
    elif name:
        rows = [_copy_row(copy) for copy in found[0].copies]
        print_table(("NODE", "SITE", "STATE", "SOURCE", "REASON"), rows)
    else:
        print_table(("NAME", "SIZE", "WORKLOADS", "COPIES", "SOURCES"), list(map(_row, found)))


def _row(dataset: DatasetView) -> tuple[object, ...]:
    counts = Counter(copy.state for copy in dataset.copies)
    copies = ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))
    sources = (f"{s.location} at {s.site}" if s.site else s.location for s in dataset.sources)
    return (
        dataset.name,
        format_size(dataset.size_mib),
        dataset.workloads,
        copies,
        ", ".join(sources),
    )


def _copy_row(copy: CopyView) -> tuple[object, ...]:
    state = "in use" if copy.in_use else str(copy.state)
    if copy.state is CopyStage.FETCHING:
        state += f" {copy.done_mib / copy.size_mib:.0%}"
    return copy.node, copy.site or "", state, copy.source or "an earlier version", copy.reason
