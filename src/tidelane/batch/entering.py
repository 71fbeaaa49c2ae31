"""Commands for `tidelane exec` that reach a script's runner from outside."""

from __future__ import annotations

FOLDER_PREFIX = "tidelane-{TIDELANE_JOB}-{TIDELANE_RESTART_COUNT}-{SLURM_NODEID}-"
"""Of the runner's folder, in terms of the job's variables."""

_PATTERN = FOLDER_PREFIX.replace("{", "${") + "*"
_FIND_FOLDER = f"""\
for _ in $(seq 600); do
  for folder in "$TMPDIR"/{_PATTERN} /tmp/{_PATTERN} /var/tmp/{_PATTERN} ./{_PATTERN}; do
    [ -O "$folder" ] && [ -s "$folder/plan.json" ] && break 2
  done
  folder=; sleep 0.1
done
[ -n "$folder" ] || {{ echo "the job's script has not started." >&2; exit 1; }}
unset TIDELANE_BATCH_PLAN TIDELANE_BATCH_RUNNER
"""


def inside(line: str, *arguments: str) -> tuple[str, ...]:
    """Runs a shell line once the script has started, with the runner's folder in `$folder`."""
    return "/bin/sh", "-c", _FIND_FOLDER + line, "sh", *arguments


def signal_command(number: int, to: str) -> tuple[str, ...]:
    """`to` is `steps`, `script` or `all`."""
    return inside('exec "$folder/bin/scontrol" signal "$@"', str(number), to)


def requeue_command() -> tuple[str, ...]:
    return inside('exec "$folder/bin/scontrol" requeue "$SLURM_JOB_ID"')
