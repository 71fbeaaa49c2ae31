"""What-if on the real scheduler."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tidelane.cli.output import AsJson
from tidelane.model.errors import Refused

commands = typer.Typer()


@commands.command(rich_help_panel="Plan")
def simulate(
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="FILE...", help="The scenario's specs.")
    ] = None,
    mode: Annotated[
        Literal["tidal", "evict", "static"],
        typer.Option(help="The whole ladder, only eviction, or each service's peak reserved."),
    ] = "tidal",
    compare: Annotated[bool, typer.Option("--compare", help="Run all three modes.")] = False,
    events: Annotated[Path | None, typer.Option(help="Write what happens, as JSON Lines.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write a report on all three modes.")] = None,
    pack: Annotated[bool, typer.Option("--pack", help="Only pack --jobs onto --nodes.")] = False,
    nodes: Annotated[Path | None, typer.Option(help="With --pack: a CSV list of nodes.")] = None,
    jobs: Annotated[Path | None, typer.Option(help="With --pack: a CSV list of pods.")] = None,
    as_json: AsJson = False,
) -> None:
    """Play a scenario on the real scheduler, with simulated hardware and time."""
    from tidelane.cli import simulating
    from tidelane.sim.modes import Mode
    from tidelane.sim.scenario import read_scenario

    if pack or nodes or jobs:
        if files or html or not (pack and nodes and jobs):
            raise Refused('to pack, write "simulate --pack --nodes CSV --jobs CSV" and no specs.')
        simulating.run_packing(nodes, jobs, events, as_json)
        return
    if not files:
        raise Refused('name the scenario, as in "tidelane simulate cluster.yaml chat.yaml".')
    if events and (compare or html):
        raise Refused("--events follows one run. Give it with --mode, not --compare or --html.")
    scenario = read_scenario(files)
    if html:
        from tidelane.cli.html_report import run_report

        results = run_report(scenario, files, html)
    else:
        results = simulating.run_modes(scenario, list(Mode) if compare else [Mode(mode)], events)
    simulating.show(results, as_json)
