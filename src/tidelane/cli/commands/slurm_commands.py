"""Slurm's commands, for the PATH."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

import tidelane
from tidelane.batch.commands import COMMANDS
from tidelane.cli.output import plain
from tidelane.model.errors import Refused

commands = typer.Typer()

_MARK = "# Written by tidelane slurm-commands.\n"


@commands.command("slurm-commands", rich_help_panel="Workloads")
def slurm_commands(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder to put on the PATH.")],
) -> None:
    """Write sbatch, squeue, scancel, sacct, sinfo, scontrol, srun, salloc and sacctmgr into DIR."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if taken := [name for name in COMMANDS if _is_foreign(folder / name)]:
            raise Refused(f"{folder / taken[0]} is another program. Choose an empty folder.")
        for name in COMMANDS:
            (folder / name).write_text(_program(name))
            (folder / name).chmod(0o755)
    except OSError as error:
        raise Refused(f"cannot write to {folder}: {error.strerror}. Choose another.") from None
    print(plain(f'export PATH={shlex.quote(str(folder.absolute()))}:"$PATH"'))


def _is_foreign(path: Path) -> bool:
    if not path.is_file() or path.is_symlink():
        return os.path.lexists(path)
    with path.open("rb") as file:
        return _MARK.encode() not in file.read(100)


def _program(name: str) -> str:
    """Python is told where its packages are, since finding them takes longer than the command."""
    places = [*sys.path[not sys.flags.safe_path :], str(Path(tidelane.__file__).parents[1])]
    code = f"import sys; sys.path[:] = {list(dict.fromkeys(map(os.path.abspath, places)))!r}; "
    code += f"from tidelane.cli.slurm_client import main; sys.exit(main({name!r}, sys.argv[1:]))"
    # Debian's sh would drop the functions that the user exports. -p skips $BASH_ENV.
    shell = "/bin/bash -p" if os.path.exists("/bin/bash") else "/bin/sh"
    return f'#!{shell}\n{_MARK}exec {shlex.join([sys.executable, "-I", "-S", "-c", code])} "$@"\n'
