"""Commands for pools."""

import typer

from tidelane.cli.connecting import transport
from tidelane.cli.output import AsJson, age, clock, print_json, print_table
from tidelane.model.fleet_views import MachineView, PoolView

commands = typer.Typer()
PANEL = "Fleet"


@commands.command(rich_help_panel=PANEL)
def pools(as_json: AsJson = False) -> None:
    """List pools, what is wrong with them, their machines, and what is prepaid."""
    found = transport().call("GET", "/pools", list[PoolView])
    if as_json:
        print_json(found)
        return
    head = ("NAME", "PROVIDER", "STATE", "NODES", "LIMIT", "COST/H", "REASON")
    rows = (
        (p.name, p.provider, p.state, p.nodes, p.most, f"{p.hourly_cost:.2f}", p.reason)
        for p in found
    )
    print_table(head, rows, 'There is no pool. Apply a spec with "type: pool".')
    if machines := [(pool.name, machine) for pool in found for machine in pool.machines]:
        print()
        print_table(
            ("MACHINE", "POOL", "STATE", "SINCE", "KIND", "ID", "REASON"),
            (
                (m.name, pool, m.state, age(m.since), m.kind, m.provider_id, _reason(m))
                for pool, m in machines
            ),
        )
    if prepaid := [(pool.name, each) for pool in found for each in pool.prepaid]:
        print()
        print_table(
            ("PREPAID", "POOL", "HELD", "LEFT", "STARTS", "ENDS"),
            (
                (p.kind, pool, p.held, p.left, clock(p.starts_at), clock(p.ends_at))
                for pool, p in prepaid
            ),
        )


def _reason(machine: MachineView) -> str:
    return machine.reason or (machine.choice and f"asked for as {machine.choice}")
