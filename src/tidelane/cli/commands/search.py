"""Finding nodes, GPUs and workloads."""

import shlex
from typing import Annotated

import typer

from tidelane.cli.connecting import transport
from tidelane.cli.output import AsJson, print_json, print_table

commands = typer.Typer()


@commands.command(
    rich_help_panel="Fleet",
    context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]},
)
def search(
    query: Annotated[list[str], typer.Argument(help="Such as 'model:H100 state:idle site:lab'.")],
    limit: Annotated[int, typer.Option(help="How many results, at most.")] = 1000,
    as_json: AsJson = False,
) -> None:
    """Find nodes, GPUs and workloads in every pool.

    Every term must hold: FIELD:VALUE, FIELD>NUMBER, -FIELD:VALUE for its opposite, or a part of a
    name. The fields are kind, name, state, model, pool, node, gpus, gpu_memory, utilization, cpu,
    memory, owner, queue, type, tier, priority and id; any other is a label.
    """
    from tidelane.model.team_views import Hits

    asked = {"q": query[0] if len(query) == 1 else shlex.join(query), "limit": limit}
    found = transport().call("GET", "/search", Hits, query=asked)
    if as_json:
        print_json(found.hits)
    else:
        rows = (
            (h.kind, h.name, h.state, ",".join(h.nodes[:4]), h.pool, h.summary) for h in found.hits
        )
        print_table(("KIND", "NAME", "STATE", "NODE", "POOL", "DETAILS"), rows, "Nothing matches.")
    if more := found.total - len(found.hits):
        typer.echo(f"... and {more} more. Raise --limit to see them.", err=True)
