"""What a workload needs of one node. Equal shapes are scheduled as one class."""

from enum import StrEnum
from functools import lru_cache

from msgspec import Struct

from tidelane.model.hardware import Counts, Pairs
from tidelane.model.specs.workloads import JobSpec, WorkloadSpec
from tidelane.model.units import WHOLE_GPU


class Sharing(StrEnum):
    """A GPU's time is booked twice over: once by what yields, once by what it yields to."""

    YIELDS = "yields"
    """A job that the node may pause whenever a request arrives."""
    BURSTS = "bursts"
    """A replica, which computes only while it has requests."""
    SOLE = "sole"
    """Work that does neither, and so books both."""


class Shape(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    gpus: int = 0
    milli: int = WHOLE_GPU
    """Its share of each GPU; 0 for as much as `gpu_memory_mib` is of the card."""
    gpu_memory_mib: int = 0
    """Per GPU; 0 for as much as `milli` is of the card."""
    models: tuple[str, ...] = ()
    cpu_milli: int = 0
    memory_mib: int = 0
    resources: Counts = ()
    selector: Pairs = ()
    sharing: Sharing = Sharing.YIELDS
    colocated: bool = False
    """A replica that has the use of a whole card, but lets others onto it while it is quiet."""

    def share_of(self, card_mib: int) -> tuple[int, int]:
        """The milli-GPU and MiB that it books on a card of this size.

        A share of memory is rounded down, so that memory alone decides how many fit.
        """
        milli = self.milli or max(self.gpu_memory_mib * WHOLE_GPU // card_mib, 1)
        return milli, self.gpu_memory_mib or card_mib * milli // WHOLE_GPU

    def exclusive_milli(self, card_mib: int) -> int:
        """The part of a card's time that it keeps others from booking."""
        if self.colocated:
            return max(self.gpu_memory_mib * WHOLE_GPU // card_mib, 1)
        return self.share_of(card_mib)[0]


def shape_of(spec: WorkloadSpec) -> Shape:
    if spec.gpu is not None and spec.gpu.milli:
        gpus, milli = spec.gpu.count, min(spec.gpu.milli, WHOLE_GPU)
    else:
        gpus, milli = (1, 0) if spec.gpu_memory else (0, WHOLE_GPU)
    named_nodes = spec.node_terms() if isinstance(spec, JobSpec) else {}
    shape = Shape(
        gpus=gpus,
        milli=milli,
        gpu_memory_mib=spec.gpu_memory or 0,
        models=spec.gpu.models if spec.gpu else (),
        cpu_milli=spec.cpu,
        memory_mib=spec.memory,
        resources=tuple(sorted(item for item in spec.resources.items() if item[1])),
        selector=tuple(sorted((spec.selector | named_nodes).items())),
        sharing=_sharing(spec),
    )
    return _interned(shape)


@lru_cache(maxsize=4096)
def _interned(shape: Shape) -> Shape:
    """Shapes key many tables, and a key that is the very same object needs no comparing."""
    return shape


def _sharing(spec: WorkloadSpec) -> Sharing:
    # The members of a gang wait for each other, so they give way through the core and not alone.
    if spec.nodes.max > 1:
        return Sharing.SOLE
    if not isinstance(spec, JobSpec):
        return Sharing.BURSTS if spec.tier == "online" else Sharing.SOLE
    yields = spec.tier == "offline" and spec.preemption == "suspend"
    return Sharing.YIELDS if yields else Sharing.SOLE
