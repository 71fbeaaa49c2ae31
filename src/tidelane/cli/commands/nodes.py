"""Commands for the fleet's nodes."""

from collections import Counter
from typing import Annotated

import typer

from tidelane.cli.output import AsJson, clock, plain, print_json, print_table
from tidelane.client.api import Client
from tidelane.model.drains import DrainPlan
from tidelane.model.units import GIB, SECOND, roughly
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
    reason: Annotated[
        str | None, typer.Option(help="Shown with the node, and to its users.")
    ] = None,
    deadline: Annotated[
        str | None,
        typer.Option(help="Let its work go on, and have it empty by then: 2h, or a time in UTC."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what it would stop and lose.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Move work off a node, keep new work from it, and say what that loses."""
    client = Client()
    plan = client.plan_drain(node, deadline=deadline)
    if not dry_run:
        client.drain(node, force=force, reason=reason, deadline=deadline)
    if as_json:
        print_json(plan)
        return
    if dry_run:
        print(f"Nothing was changed. A drain of {plain(node)} would do this.")
    else:
        print(_drained(node, next((each for each in client.nodes() if each.name == node), None)))
    _print_plan(plan, bool(deadline))


@commands.command(rich_help_panel=PANEL)
def undrain(node: Node) -> None:
    """Let a drained node take work again."""
    client = Client()
    client.undrain(node)
    reason = next((each.reason for each in client.nodes() if each.name == node), "")
    print(plain(f"{node} is not drained, but: {reason}" if reason else f"{node} takes work again."))


def _drained(name: str, node: NodeView | None) -> str:
    if node is None:
        return f"{plain(name)} is declared dead, and its jobs are queued again."
    by = f" It will be empty by {clock(node.drain_deadline_at)}." if node.drain_deadline_at else ""
    silent = " It is not responding, so its jobs are stopped only once it is back."
    return f"{plain(name)} is draining.{silent if node.state == 'silent' else by}"


def _print_plan(plan: DrainPlan, has_deadline: bool) -> None:
    rows = [
        (
            each.name,
            each.owner,
            each.state,
            each.action,
            roughly(int(each.unsaved_seconds * SECOND)) if each.action == "evicted" else "",
            "; ".join(each.notes),
        )
        for each in plan.effects
    ]
    head = ("NAME", "OWNER", "STATE", "ACTION", "UNSAVED", "NOTE")
    print_table(head, rows, "No work runs on it.")
    if plan.unsaved_gpu_hours:
        when = "before the deadline" if has_deadline else "within their grace"
        hours = f"{plan.unsaved_gpu_hours:.2f} GPU-hours of work"
        print(f"{hours} are in no checkpoint, and are lost unless the jobs save {when}.")


def _row(node: NodeView) -> tuple[str, ...]:
    models = ", ".join(f"{m}:{n}" for m, n in Counter(gpu.model for gpu in node.gpus).items())
    activities = Counter(gpu.activity or gpu.state for gpu in node.gpus)
    uses = ", ".join(f"{n} {activity}" for activity, n in activities.items())
    notes = [node.reason, *(f"{key}={value}" for key, value in node.labels.items())]
    notes += [f"empty by {clock(node.drain_deadline_at)}"] if node.drain_deadline_at else []
    notes += [f"reserved by {', '.join(node.reservations)}"] if node.reservations else []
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
