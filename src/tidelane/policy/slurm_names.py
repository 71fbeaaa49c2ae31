"""Slurm's partitions, accounts and QOS, as an admin has mapped them to queues."""

from collections.abc import Iterable
from typing import NamedTuple

from tidelane.model.errors import Problem, Refused, suggestion
from tidelane.model.specs.queue import QueueSpec, SlurmNames
from tidelane.model.specs.workloads import JobSpec

DEFAULT_QUEUE = "default"


class SlurmRequest(NamedTuple):
    """In order of precedence. What a script left out is empty."""

    account: str = ""
    qos: str = ""
    partition: str = ""


def request_of(job: JobSpec) -> SlurmRequest:
    if not (slurm := job.slurm):
        return SlurmRequest()
    return SlurmRequest(slurm.account or "", slurm.qos or "", slurm.partition or "")


class QueueMap:
    def __init__(self, queues: Iterable[QueueSpec]) -> None:
        declared = {queue.name: queue.slurm or SlurmNames() for queue in queues}
        self._names = {DEFAULT_QUEUE: SlurmNames()} | dict(sorted(declared.items()))
        self._shown: dict[tuple[str, SlurmRequest], SlurmRequest] = {}

    def partitions_of(self, queue: str) -> tuple[str, ...]:
        """A queue that lists no partition is one, under its own name."""
        return self._listed(queue)["partition"] or (queue,)

    def accounts_of(self, queue: str) -> tuple[str, ...]:
        return self._listed(queue)["account"] or (queue,)

    def partitions(self) -> list[str]:
        """The default comes first."""
        return list(dict.fromkeys(p for queue in self._names for p in self.partitions_of(queue)))

    def queue_for(self, request: SlurmRequest) -> str | None:
        """The queue that matches most closely. Of several partitions, the first with a queue."""
        for partition in request.partition.split(","):
            one = request._replace(partition=partition or self.partitions_of(DEFAULT_QUEUE)[0])
            ranks = {queue: rank for queue in self._names if (rank := self._match(queue, one))}
            if ranks:
                return max(ranks, key=ranks.__getitem__)
        return None

    def checked_queue_for(self, request: SlurmRequest, warnings: list[str]) -> str | None:
        """A name that leads nowhere is refused if the admin has mapped its kind, else ignored."""
        queue, mapped = self.queue_for(request), []
        for kind, asked in request._asdict().items():
            listed = {name for each in self._names for name in self._listed(each)[kind]}
            own = (each for each in self._names if kind != "qos" and not self._listed(each)[kind])
            known = listed.union(own)
            if asked and listed:
                mapped.append(f"--{kind}={asked[:40]}")
            if asked and known.isdisjoint(asked.split(",")):
                if listed:
                    message = f'there is no {kind} "{asked[:40]}". {suggestion(asked[:40], known)}'
                    raise Refused(Problem(message, f"--{kind}"))
                warnings.append(f"ignoring --{kind}, since no queue lists one.")
        if mapped and not queue:
            raise Refused(
                f'no queue takes {" ".join(mapped)}. See what each needs in "tidelane get queues".'
            )
        return queue

    def shown_for(self, job: JobSpec) -> SlurmRequest:
        """What it asked for, unless it has been moved since. Its queue fills in the rest."""
        key = queue, asked = job.queue, request_of(job)
        if key not in self._shown:
            if (self.queue_for(asked) or DEFAULT_QUEUE) != queue:
                asked = SlurmRequest()
            self._shown[key] = SlurmRequest(
                asked.account or self.accounts_of(queue)[0],
                asked.qos or next(iter(self._listed(queue)["qos"]), "normal"),
                asked.partition or self.partitions_of(queue)[0],
            )
        return self._shown[key]

    def _match(self, queue: str, request: SlurmRequest) -> tuple[int, ...]:
        """Empty for no match. A queue's own name counts like a list of one."""
        lists, asked = self._listed(queue), request._asdict()
        listed = [kind for kind, names in lists.items() if names]
        named = [k for k in ("account", "partition") if k not in listed and asked[k] == queue]
        matched = [kind for kind in listed if asked[kind] in lists[kind]]
        if not named and not (listed and matched == listed):
            return ()
        # Tools name the default account or partition when their user has named none.
        kinds = matched + (named if queue != DEFAULT_QUEUE else [])
        return len(kinds), *(kind in kinds for kind in lists), len(matched)

    def _listed(self, queue: str) -> dict[str, tuple[str, ...]]:
        names = self._names.get(queue) or SlurmNames()
        return {"account": names.accounts, "qos": names.qos, "partition": names.partitions}
