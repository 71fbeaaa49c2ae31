"""The demo."""

from pathlib import Path
from typing import Annotated

import typer

from tidelane.cli.output import AsJson, print_json

commands = typer.Typer()


@commands.command(rich_help_panel="Run a cluster")
def demo(
    seconds: Annotated[float, typer.Option(min=1, max=86_400, help="How long it plays.")] = 50,
    traffic: Annotated[
        Path | None, typer.Option(help="A CSV file of times and requests, in place of Azure's day.")
    ] = None,
    demand: Annotated[
        str | None, typer.Option(help="What in that file is the demand: a column, sum or rows.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Play a day of real traffic against real processes on idle GPUs, or else emulated ones."""
    from rich.console import Console

    from tidelane.demo import scene, screen
    from tidelane.demo.main import run_demo
    from tidelane.formats.traffic import read_traffic

    series = read_traffic(traffic, demand) if traffic else scene.AZURE_DAY
    credit = traffic.name if traffic else scene.AZURE_CREDIT
    console = Console(highlight=False, markup=False, soft_wrap=True, quiet=as_json)
    figures = run_demo(series, credit, seconds, console)
    if as_json:
        print_json(figures)
    else:
        screen.conclude(console, figures)
