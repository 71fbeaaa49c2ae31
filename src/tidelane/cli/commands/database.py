"""Backing up, restoring and moving the database. These go to it directly, not through a server."""

from pathlib import Path
from typing import Annotated

import typer

from tidelane.host.home import default_database, home
from tidelane.model.units import counted

commands = typer.Typer()
db = typer.Typer(no_args_is_help=True, help="Back up, restore or move the database.")
commands.add_typer(db, name="db", rich_help_panel="Run a cluster")

Database = Annotated[
    str | None,
    typer.Option(
        metavar="URL", envvar="TIDELANE_DATABASE", help="The default is SQLite in the state folder."
    ),
]


@db.command()
def backup(
    file: Annotated[Path, typer.Argument(help="The file to make.")], database: Database = None
) -> None:
    """Copy the database into one file, while the server runs."""
    from tidelane.store import copying

    rows = copying.back_up(database or default_database(), file)
    print(f"Saved {counted(rows, 'row')} to {file}.")


@db.command()
def restore(
    file: Annotated[Path, typer.Argument(help="A backup.")], database: Database = None
) -> None:
    """Fill an empty database from a backup."""
    from tidelane.store import copying

    if not database:
        home().mkdir(mode=0o700, parents=True, exist_ok=True)
    rows = copying.restore(file, database or default_database())
    print(f"Restored {counted(rows, 'row')}. Start a server on that database.")


@db.command()
def move(
    to: Annotated[str, typer.Argument(metavar="URL", help="An empty database.")],
    database: Database = None,
) -> None:
    """Copy the database to another, and close it to servers. Running work goes on."""
    from tidelane.store import copying

    rows = copying.move(database or default_database(), to)
    print(f"Moved {counted(rows, 'row')}. Start the server with --database and the new URL.")
