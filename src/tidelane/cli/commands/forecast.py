"""What is expected of a service's demand."""

import time
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from tidelane.cli.connecting import WorkloadName, transport
from tidelane.cli.output import AsJson, clock, print_facts, print_json, print_table
from tidelane.model.errors import Refused
from tidelane.model.forecasts import ForecastView
from tidelane.model.units import SECOND, roughly

commands = typer.Typer()

WEEK_S = 7 * 86_400
MAX_POINTS_SENT = 100_000


@commands.command(rich_help_panel="Plan")
def forecast(
    name: WorkloadName,
    seed: Annotated[
        Path | None, typer.Option(help="First add history from a CSV file of times and demand.")
    ] = None,
    demand: Annotated[
        str | None, typer.Option(help="What in that file is the demand: a column, sum or rows.")
    ] = None,
    seed_query: Annotated[
        str | None, typer.Option(metavar="PROMQL", help="First add history from Prometheus.")
    ] = None,
    peak_replicas: Annotated[
        float | None,
        typer.Option(help="What that history's peak needs, if it is not in concurrent requests."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a service's predicted demand, its capacity plan and the forecast's track record."""
    if seed and seed_query:
        raise Refused("give --seed or --seed-query, and not both.")
    if peak_replicas is not None and not (seed or seed_query):
        raise Refused("--peak-replicas scales a history. Give it with --seed or --seed-query.")
    if demand and not seed:
        raise Refused("--demand says how to read a file. Give it with --seed.")
    server, path = transport(), f"/workloads/{quote(name.replace('/', ':'), safe='')}"
    if seed or seed_query:
        source = {"points": _points(seed, demand)} if seed else {"query": seed_query}
        server.call(
            "POST", f"{path}/history", bytes, body={**source, "peak_replicas": peak_replicas}
        )
    view = server.call("GET", f"{path}/forecast", ForecastView)
    if as_json:
        print_json(view)
    else:
        _show(view)


def _points(path: Path, demand: str | None) -> list[tuple[float, float]]:
    """A file without dates ends now. One with old dates is moved up by whole weeks."""
    from tidelane.formats.traffic import read_traffic

    series, now_s = read_traffic(path, demand), time.time()
    began_s = now_s - series.times_s[-1]
    if series.began_s is not None:
        began_s -= (began_s - series.began_s) % WEEK_S
    points = [(began_s + t, value) for t, value in zip(series.times_s, series.values, strict=True)]
    size = -(-len(points) // MAX_POINTS_SENT)
    return [max(points[n : n + size], key=lambda p: p[1]) for n in range(0, len(points), size)]


def _show(view: ForecastView) -> None:
    facts = {
        "Demand now": f"{view.demand:.2f} replicas",
        "Replicas": f"{view.serving} serving, {view.warm} warm, {view.asleep} asleep",
        "Plan": "follows the forecast" if view.following else "reacts to demand as it comes",
        "Trouble": view.trouble,
        "Track record": "none yet; it needs 30 hours of history",
    }
    if record := view.track_record:
        facts["Track record"] = (
            f"its {record.quantile:.0%} bound held in {record.covered:.0%} of "
            f"{record.predictions} past predictions"
        )
        facts["Pinball loss"] = (
            f"{record.loss:.3g}; last value {record.loss_of_last_value:.3g}; "
            f"same time yesterday {record.loss_of_yesterday:.3g}"
        )
    print_facts(facts)
    print()
    leads = ((lead.way, roughly(int(lead.seconds * SECOND)), lead.replicas) for lead in view.leads)
    print_table(("WAY", "TAKES", "REPLICAS"), leads)
    print()
    rows = ((clock(p.time_s)[:16], f"{p.expected:.1f}", f"{p.upper:.1f}") for p in view.prediction)
    print_table(("TIME", "EXPECTED", "UPPER"), rows, "There is no history to predict from yet.")
