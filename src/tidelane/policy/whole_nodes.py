"""An exclusive job into one that books whole nodes, so that rules, quotas and bills see it all."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tidelane.core.queries import SMALL_JOBS, ClusterState, all_free, fits, kinds_on_offer
from tidelane.model.errors import Problem, Refused
from tidelane.model.hardware import Hardware
from tidelane.model.shape import Shape, shape_of
from tidelane.model.specs.node_choice import CPU_LABEL, GPUS_LABEL
from tidelane.model.specs.parsing import revised
from tidelane.model.specs.workloads import WorkloadSpec
from tidelane.model.units import counted, format_milli


class Size(NamedTuple):
    gpus: int
    cpu_milli: int = 0
    """0 for a node that a pool has yet to provide, whose cores are not known exactly."""
    small_jobs: int = 0

    def __str__(self) -> str:
        cores = f" and {counted(format_milli(self.cpu_milli), 'core')}" if self.cpu_milli else ""
        return counted(self.gpus, "GPU") + cores


def with_whole_nodes(state: ClusterState, job: WorkloadSpec) -> tuple[WorkloadSpec, Size]:
    shape = shape_of(job)
    matching = (i.node.hardware for i in state.node_infos.values() if i.matches(shape.selector))
    joined = Counter(_sizes(matching, shape))
    enough = [size for size, nodes in joined.items() if nodes >= job.nodes.min]
    offered = (size.gpus for size in _sizes(filter(None, kinds_on_offer(state)), shape))
    if not (sizes := enough or [Size(gpus) for gpus in offered if gpus] or list(joined)):
        message = "no known node could hold it, so it is not clear what to book. Ask for less."
        raise Refused(Problem(message, "exclusive"))
    whole = revised(job, **_booking(job, size := min(sizes)))
    assert isinstance(whole, WorkloadSpec)
    return whole, size


def _sizes(nodes: Iterable[Hardware], shape: Shape) -> Iterator[Size]:
    for hardware in nodes:
        if fits(free := all_free(hardware), hardware, shape):
            yield Size(len(hardware.devices), hardware.cpu_milli, dict(free.resources)[SMALL_JOBS])


def _booking(job: WorkloadSpec, size: Size) -> Mapping[str, Any]:
    models = "|".join(job.gpu.models) if job.gpu else ""
    gpus = f"{models}:{size.gpus}" if models else size.gpus
    selector = job.selector | {GPUS_LABEL: str(size.gpus)}
    fields = {"gpu": gpus or None, "gpu_memory": None, "selector": selector}
    if not size.cpu_milli:
        return fields
    cores = format_milli(size.cpu_milli)
    return fields | {
        "cpu": cores,
        "resources": job.resources | {SMALL_JOBS: size.small_jobs},
        "selector": selector | {CPU_LABEL: str(cores)},
    }
