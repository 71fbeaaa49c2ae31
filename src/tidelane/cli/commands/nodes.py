"""Commands for the fleet's nodes."""

from collections import Counter
from typing import Annotated

import typer

from tidelane.cli.output import AsJson, plain, print_json, print_table
from tidelane.client.api import Client
from tidelane.model.units import GIB
from tidelane.model.views import NodeView

commands = typer.Typer()
PANEL = "Fleet"

Node = Annotated[str, typer.Argument(help="The node's name.")]


@commands.command(rich_help_panel=PANEL)
def nodes(as_json: AsJson = False) -> None:
    """List nodes and what their GPUs do."""
    found = Client().nodes()
    if as_json:
        print_json(found)
        return
    head = ("NAME", "STATE", "GPUS", "USE", "CPU", "MEMORY", "NOTE")
    print_table(head, map(_row, found), 'No node has joined. Start one with "tidelane agent".')


@commands.command(rich_help_panel=PANEL)
def drain(
    node: Node,
    force: Annotated[
        bool, typer.Option("--force", help="Declare an unresponsive node dead; requeue its jobs.")
    ] = False,
) -> None:
    """Move work off a node, and keep new work from it."""
    client = Client()
    client.drain(node, force=force)
    if force and all(each.name != node for each in client.nodes()):
        print(f"{plain(node)} is declared dead, and its jobs are queued again.")
    else:
        print(f"{plain(node)} is draining.")


@commands.command(rich_help_panel=PANEL)
def undrain(node: Node) -> None:
    """Let a drained node take work again."""
    Client().undrain(node)
    print(f"{plain(node)} takes work again.")


def _row(node: NodeView) -> tuple[str, ...]:
    models = ", ".join(f"{m}:{n}" for m, n in Counter(gpu.model for gpu in node.gpus).items())
    activities = Counter(gpu.activity or gpu.state for gpu in node.gpus)
    uses = ", ".join(f"{n} {activity}" for activity, n in activities.items())
    notes = [node.reason, *(f"{key}={value}" for key, value in node.labels.items())]
    for gpu in node.gpus:
        if gpu.fault or gpu.withheld:
            notes.append(f"GPU {gpu.index}: {gpu.fault or gpu.withheld}")
        if gpu.foreign_mib:
            notes.append(f"GPU {gpu.index}: {gpu.foreign_mib / GIB:.1f}GiB in foreign use")
    return (
        node.name,
        node.state,
        f"{models} (emulated)" if node.emulated else models,
        uses,
        f"{node.cpu_booked:g}/{node.cpu:g}",
        f"{node.memory_booked_mib / GIB:.0f}/{node.memory_mib / GIB:.0f}GiB",
        "; ".join(filter(None, notes)),
    )
