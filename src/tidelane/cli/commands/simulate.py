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
    lose_site: Annotated[
        str | None, typer.Option(metavar="SITE", help="Lose this site at the peak of demand.")
    ] = None,
    live: Annotated[
        bool, typer.Option("--live", help="Play a snapshot of the live cluster, plus any files.")
    ] = False,
    replay: Annotated[
        Path | None, typer.Option(help="Take a server's recorded steps again, and compare.")
    ] = None,
    pack: Annotated[bool, typer.Option("--pack", help="Only pack --jobs onto --nodes.")] = False,
    nodes: Annotated[Path | None, typer.Option(help="With --pack: a CSV list of nodes.")] = None,
    jobs: Annotated[Path | None, typer.Option(help="With --pack: a CSV list of pods.")] = None,
    as_json: AsJson = False,
) -> None:
    """Play a scenario on the real scheduler, with simulated hardware and time."""
    from tempfile import TemporaryDirectory

    from tidelane.cli import simulating
    from tidelane.sim.modes import Mode
    from tidelane.sim.scenario import losing, read_scenario

    files = files or []
    packs, plays = pack or nodes or jobs, files or live or html or compare or lose_site
    if replay:
        if packs or plays:
            raise Refused("a replay needs nothing but its recording. Give --replay alone.")
        return simulating.run_replay(replay, events, as_json)
    if packs:
        if plays or not (pack and nodes and jobs):
            raise Refused('to pack, write "simulate --pack --nodes CSV --jobs CSV" and no specs.')
        return simulating.run_packing(nodes, jobs, events, as_json)
    if not (files or live):
        raise Refused('name the scenario, as in "tidelane simulate cluster.yaml chat.yaml".')
    if events and compare:
        raise Refused("--events follows one run. Give it with --mode, and not with --compare.")
    with TemporaryDirectory() as folder:
        if live:
            simulating.take_snapshot(Path(folder))
        scenario = read_scenario([Path(folder), *files] if live else files)
    if lose_site:
        scenario = losing(scenario, lose_site)
    modes = list(Mode) if compare else [Mode(mode)]
    if html:
        from tidelane.cli.html_report import run_report

        results = [r for r in run_report(scenario, files, html) if r.mode in modes]
    if events or not html:
        results = simulating.run_modes(scenario, modes, events)
    return simulating.show(results, as_json)


@commands.command(rich_help_panel="Plan")
def snapshot(folder: Annotated[Path, typer.Argument(help="Where to write it.")]) -> None:
    """Save the live cluster and its last day of demand as a scenario, to edit and simulate."""
    from tidelane.cli.simulating import take_snapshot

    if (folder / "scenario.yaml").exists():
        raise Refused(f"{folder} already holds a scenario. Name another folder.")
    take_snapshot(folder)
    print(f'Play it with "tidelane simulate {folder}".')
