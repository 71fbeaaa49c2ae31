"""Where the GPU time went that was not goodput. The simulator and a live fleet both ask here."""

from typing import NamedTuple, Self

from msgspec import Struct
from msgspec.structs import astuple

from tidelane.core.queries import Cause, ClusterState, barred_nodes


class GpuTime(Struct, frozen=True, omit_defaults=True, gc=False):
    """What was observed, in GPU-seconds. It is stored, so a new field needs a default."""

    capacity: float = 0
    held: float = 0
    # Parts of what was held:
    served: float = 0
    """Demand that was met. A replica with half of its slots filled counts as half."""
    trained: float = 0
    """Including what was lost afterwards."""
    lost: float = 0
    starting: float = 0
    copying: float = 0
    workless: float = 0
    """Held by jobs that had nothing to do."""
    rounding: float = 0
    # Parts of what was free:
    reserved: float = 0
    unwanted: float = 0
    """No job that was allowed to run waited for it."""

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def kept(self) -> float:
        """An eviction may undo training from before the time that is looked at."""
        return max(self.trained - self.lost, 0)


class Loss(Struct):
    """Shares of all GPU time. With the goodput they add up to 1."""

    rounding: float
    headroom: float
    copies: float
    cold_starts: float
    lost_work: float
    fragments: float
    reservations: float
    no_work: float


class Wording(NamedTuple):
    title: str
    meaning: str
    remedy: str
    """The change that wins most of it back. Words between backticks are fields of a spec."""


CAUSES = {
    "rounding": Wording(
        "rounding up to whole replicas",
        "The unused part of replicas that had some load.",
        "Give services and jobs a `gpu_memory`, so that quiet replicas share a GPU and a job "
        "runs between their requests.",
    ),
    "headroom": Wording(
        "headroom",
        "Replicas that were ready and not needed.",
        "Make `replicas` a range with a low minimum, and give the service an `offload`, so that "
        "spare replicas sleep.",
    ),
    "copies": Wording(
        "copies",
        "Offloads, restores, wakes and stops, and gangs that waited for one of their members.",
        "Choose `gpu_memory` so that a job and a replica fit on one GPU together. A pause copies "
        "nothing.",
    ),
    "cold_starts": Wording(
        "cold starts",
        "Jobs and replicas that were starting.",
        "Give jobs and services an `offload`, so that they wake up and do not start again.",
    ),
    "lost_work": Wording(
        "lost work",
        "Training that an eviction or a fault undid.",
        "Give jobs an `offload`, so that they are not evicted. Where they cannot have one, save "
        "checkpoints more often.",
    ),
    "fragments": Wording(
        "fragments",
        "Free GPUs that none of the waiting jobs could use.",
        "Ask for numbers of GPUs that divide a node, such as 1, 2, 4 or 8, or queue some small "
        "jobs to fill the gaps.",
    ),
    "reservations": Wording(
        "reservations",
        "Free GPUs that were kept for a job that could not start yet, or for a queue.",
        "Give jobs a `max_duration`, so that short ones can run until the GPUs are needed. Make "
        "a `type: reservation` no larger than its queue can use.",
    ),
    "no_work": Wording(
        "no work to run",
        "GPUs that were free while no job could run, or held by a job with nothing to do.",
        "Keep jobs of low priority waiting, in a queue without a `limit`. Give notebooks an "
        "`idle_timeout`.",
    ),
}
"""By the fields of `Loss`."""


def loss_of(time: GpuTime) -> Loss:
    """Headroom and fragments are what the other causes leave."""
    lost, starts, copies, workless, rounding, headroom = _split(
        time.held - time.served - time.kept,
        time.trained - time.kept,
        time.starting,
        time.copying,
        time.workless,
        time.rounding,
    )
    reserved, unwanted, fragments = _split(time.capacity - time.held, time.reserved, time.unwanted)
    parts = (rounding, headroom, copies, starts, lost, fragments, reserved, unwanted + workless)
    return Loss(*(round(part / (time.capacity or 1), 9) for part in parts))


def _split(whole: float, *wanted: float) -> list[float]:
    """Each part as far as the whole reaches, and then the rest."""
    parts = []
    for amount in (*wanted, whole):
        parts.append(max(min(amount, whole), 0.0))
        whole -= parts[-1]
    return parts


def wanted_and_reserved(state: ClusterState) -> tuple[bool, set[str]]:
    """Whether any job waits for GPUs, and the nodes that are kept for somebody."""
    wanted = not state.suspended.groups.keys() <= state.services.keys()
    groups = state.nominated.groups.values()
    nodes = {state.allocations[id_].node for group in groups for id_ in group}
    booked = state.advance_reservations.live.values()
    nodes.update(*(each.nodes for each in booked if each.start_ns <= state.now))
    for alike in state.pending.classes.values():
        if alike.outcome.blocked in (Cause.NO_ROOM, Cause.NODES_RESERVED):
            wanted |= alike.key.shape.gpus > 0
            if alike.outcome.reservation:
                nodes |= alike.outcome.reservation.nodes
            if booked:
                nodes |= barred_nodes(state, alike.head)
    return wanted, nodes
