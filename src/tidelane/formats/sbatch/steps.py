"""What a script's text says of its `srun` steps: their image, and options that will be refused.

No shell is run, so this can be wrong. `srun` checks again when a step starts.
"""

import re
from collections.abc import Iterator, Mapping

from tidelane.batch.srun_options import NO_PMI, REFUSED
from tidelane.formats.sbatch.options import Option

_VALUE = r"""(?:"[^"\n]*"|'[^'\n]*'|\$\{[^{}\n]*\}|[^\s"';)])+"""
_CONTAINER = ("container-image", "container-mounts")
_TELLING = ("mpi", "multi-prog", "het-group", "bcast", "task-prolog", "task-epilog", *_CONTAINER)
"""Options that no other program is likely to have, so that they count wherever they stand."""
_OPTION = re.compile(rf"(?<![\w-])--({'|'.join(_TELLING)})(?![\w-])(?:(?:=|[ \t]+)({_VALUE}))?")
_ASSIGNMENT = re.compile(rf"""\s*(?:(?:export\s+)?(\w+)=({_VALUE})|:\s+"?(\$\{{(\w+):=.*\}}))""")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?::?[-=]([^{}]*))?\}")
_MPIRUN = re.compile(r"(?<![\w.-])mpi(?:run|exec)\s")
MAX_VALUE = 4096


def read_steps(
    script: str, source: str, env: Mapping[str, str], nodes: int, warnings: list[str]
) -> list[Option]:
    """The container options of its steps, with their variables filled in."""
    found, has_steps = [], bool(re.search(r"\bsrun\b", script))
    for place, line, variables in _commands(script, source, env):
        if nodes > 1 and _MPIRUN.search(line):
            warnings.append(f"{place}: mpirun cannot start ranks on other nodes. {NO_PMI}.")
        for name, written in _OPTION.findall(line) if has_steps else ():
            value = _expanded(written, variables)
            if name in _CONTAINER and value:
                found.append(Option(name, value, place))
            elif name in _CONTAINER:
                way_out = f"Write it out, or give it as #SBATCH --{name}"
                warnings.append(f"{place}: --{name} is not known before the job runs. {way_out}.")
            elif (name, value) != ("mpi", "none"):
                why = NO_PMI if name == "mpi" else REFUSED[name]
                warnings.append(f"{place}: this srun will fail. --{name}: {why}.")
    return found


def _commands(
    script: str, source: str, env: Mapping[str, str]
) -> Iterator[tuple[str, str, Mapping[str, str]]]:
    """Each line that is no comment, with the variables that are known by then."""
    variables = {name: "$" if "$" in value else value for name, value in env.items()}
    for number, line in enumerate(script.split("\n"), 1):
        if line.lstrip().startswith("#"):
            continue
        if assigned := _ASSIGNMENT.match(line):
            name, value = assigned[1] or assigned[4], assigned[2] or assigned[3]
            variables[name] = _expanded(value, variables) or "$"
        yield f"{source}:{number}", line, variables


def _expanded(written: str, variables: Mapping[str, str]) -> str:
    """Empty if only a shell could tell."""

    def value_of(use: re.Match[str]) -> str:
        return (variables.get(use[1] or use[2]) or use[3] or "$")[:MAX_VALUE]

    text = written[:MAX_VALUE]
    for _ in range(2):  # A default may hold a variable itself.
        text = _VARIABLE.sub(value_of, text)[:MAX_VALUE]
    return "" if re.search("[$`]", text) else re.sub("[\"']", "", text)
