"""What a Slurm script asks for beyond an ordinary job. `tidelane sbatch` writes this section."""

import re
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from tidelane.model.amounts import MAX_SPAN
from tidelane.model.specs.fields import Count, Nanoseconds, Section, Text, Texts
from tidelane.model.units import MINUTE

REQUEUE_EXIT_CODE = 231
"""How a script's runner says that the job is to be queued again."""
MAX_TASKS = 100_000


@lru_cache(maxsize=64)
def array_indexes(text: str) -> list[int]:
    """Read `1,4,10-20:5`."""
    indexes: set[int] = set()
    for part in text.split(",", MAX_SPAN):
        if not (match := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?", part)):
            raise ValueError(f"{part[:40]!r} is not an index or a range. Write 0-9, 1,3 or 0-9:2.")
        span = range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))
        if not span:
            raise ValueError(f"{part!r} runs backwards. Write {match[2]}-{match[1]}.")
        if len(indexes) + len(span) > MAX_SPAN:
            raise ValueError(f"it is above the limit of {MAX_SPAN} jobs. Split it.")
        indexes.update(span)
    return sorted(indexes)


def _checked_array(text: str) -> str:
    array_indexes(text)
    return text


class BatchSignal(Section):
    name: Annotated[Text, Field(pattern=r"^[A-Z][A-Z0-9]{1,7}$")]
    """Such as `USR1`."""
    before: Nanoseconds = MINUTE
    """How long before the time limit."""
    to: Literal["steps", "script"] = "steps"


class BatchSettings(Section):
    job_name: Text | None = None
    """Its name in Slurm's variables and patterns, where `name` cannot spell it."""
    partition: Text | None = None
    """With `account` and `qos`, it chooses the queue of a job that names none."""
    account: Text | None = None
    qos: Text | None = None
    arguments: Texts = ()
    tasks: Annotated[int, Field(ge=1, le=MAX_TASKS, strict=True)] | None = None
    """What `srun` starts over all nodes. The default is one on each."""
    tasks_per_node: Count = 0
    cpus_per_task: Count = 0
    gpus_per_task: Count = 0
    bind_gpus: bool = True
    """Whether each task sees only its own `gpus_per_task`."""
    array: Annotated[Text, AfterValidator(_checked_array)] | None = None
    """The indexes of the array, such as `1,4,10-20:5`."""
    input: Text | None = None
    output: Text | None = None
    """A pattern such as `logs/%x-%j.out`."""
    error: Text | None = None
    open_mode: Literal["append", "truncate"] | None = None
    """By default a first run truncates and a later one appends."""
    signal: BatchSignal | None = None
    requeue: bool = True
    """False makes it fail where it would run again from the start."""
