"""The entry point. Exit codes: 0 done, 2 refused input, 1 any other failure."""

import atexit
import gc
import os
import sys
from importlib import import_module
from typing import Annotated

import typer

import tidelane
from tidelane.cli import commands
from tidelane.cli.output import plain
from tidelane.model.errors import Refused, TidelaneError

MAX_PROBLEMS_SHOWN = 30
COMMON_MODULES = ("workloads", "run", "nodes", "specs", "daemons")


def make_app(wanted: str | None = None) -> typer.Typer:
    """With a `wanted` command it loads only as far as that, which is most of a short run."""
    app = typer.Typer(
        name="tidelane",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_tidelane)
    files = sorted(os.listdir(commands.__path__[0]))
    modules = [file[:-3] for file in files if file.endswith(".py") and not file.startswith("_")]
    namesake = [wanted] if wanted in modules else []
    for module in dict.fromkeys((*namesake, *COMMON_MODULES, *modules)):
        group: typer.Typer = import_module(f"{commands.__name__}.{module}").commands
        app.add_typer(group)
        if any(
            wanted == (c.name or c.callback.__name__)
            for c in group.registered_commands
            if c.callback
        ):
            break
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tidelane {tidelane.__version__}")
        raise typer.Exit


def _tidelane(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Lend idle inference GPUs to training, and take them back without losing work.

    Try "tidelane demo", or start a cluster on this machine with "tidelane up".
    """


def main() -> None:
    # Looking for cycles among the imports, and again at exit, would be a fifth of a short run.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    try:
        make_app(sys.argv[1] if sys.argv[1:] else None)(prog_name="tidelane")
    except Refused as refusal:
        for problem in refusal.problems[:MAX_PROBLEMS_SHOWN]:
            print(plain(problem), file=sys.stderr)
        if (more := len(refusal.problems) - MAX_PROBLEMS_SHOWN) > 0:
            print(f"... and {more} more.", file=sys.stderr)
        sys.exit(2)
    except (TidelaneError, TimeoutError) as error:
        print(f"tidelane: {plain(error)}", file=sys.stderr)
        sys.exit(1)
