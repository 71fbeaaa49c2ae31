"""Refusing at once what could never run, so that it does not wait for ever."""

from functools import lru_cache

from tidelane.core.provisioning.offers import kinds_on_offer
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.resources import accepts, all_free, fits
from tidelane.model.errors import Problem, Refused, suggestion
from tidelane.model.hardware import Hardware
from tidelane.model.shape import Shape
from tidelane.model.specs.dataset import SITE_LABEL
from tidelane.model.specs.queue import QueueSpec
from tidelane.model.specs.workloads import WorkloadSpec
from tidelane.model.units import format_milli, format_size


def check_workload(state: ClusterState, spec: WorkloadSpec, shape: Shape) -> None:
    if spec.queue != "default" and f"queue/{spec.queue}" not in state.declarations:
        queues = {"default", *(queue.name for queue in state.declared(QueueSpec))}
        message = f'there is no queue "{spec.queue}". {suggestion(spec.queue, queues)}'
        raise Refused(Problem(message, "queue"))
    if spec.data:
        _check_data(state, spec)
    offered = set(kinds_on_offer(state))
    kinds = frozenset(filter(None, offered)).union(state.capacity.kinds)
    if None not in offered and (problem := _misfit(shape, kinds)):
        raise Refused(problem)


def _check_data(state: ClusterState, spec: WorkloadSpec) -> None:
    datasets = state.data.datasets
    for name in spec.data:
        if name not in datasets:
            message = f'there is no dataset "{name}". {suggestion(name, datasets)}'
            raise Refused(Problem(message.strip(), "data"))
    bound = {n: sites for n in spec.data if (sites := datasets[n].usable_sites) is not None}
    chosen = [{spec.selector[SITE_LABEL]}] if SITE_LABEL in spec.selector else []
    if bound and not frozenset.intersection(*bound.values(), *chosen):
        limits = (f"{n} only at {', '.join(sorted(s)) or 'no site'}" for n, s in bound.items())
        message = f"no site that it may run at has all of it: it can use {'; '.join(limits)}."
        raise Refused(Problem(f"{message} Add a source or a site to the dataset.", "data"))


@lru_cache(maxsize=1024)
def _misfit(shape: Shape, kinds: frozenset[Hardware]) -> Problem | None:
    """Why no such node could hold the shape, even if empty. With none known, one may come."""
    if not kinds or any(fits(all_free(kind), kind, shape) for kind in kinds):
        return None
    models = sorted({device.model for kind in kinds for device in kind.devices})
    cards = [[d for d in kind.devices if accepts(shape.models, d.model)] for kind in kinds]
    max_gpus = max(map(len, cards))
    if shape.gpus and not models:
        return Problem("no node has a GPU. Join one that has, or emulate some.", "gpu")
    if shape.gpus and not max_gpus:
        wanted = " or ".join(shape.models) or "whole GPU"
        return Problem(f"no node has any {wanted}. The fleet has: {', '.join(models)}.", "gpu")
    if shape.gpus > max_gpus:
        message = f"no node has {shape.gpus} GPUs (the most is {max_gpus})."
        each = max(n for n in range(1, max_gpus + 1) if shape.gpus % n == 0)
        across = shape.gpus // each
        return Problem(
            f'{message} For {shape.gpus} across {across} nodes, write "gpu: {each}" and '
            f'"nodes: {across}".',
            "gpu",
        )
    largest = max((device.memory_mib for devices in cards for device in devices), default=0)
    if shape.gpu_memory_mib > largest:
        return _too_much(
            "gpu_memory", "GPU", format_size(shape.gpu_memory_mib), format_size(largest)
        )
    if shape.cpu_milli > (cpu := max(kind.cpu_milli for kind in kinds)):
        return _too_much("cpu", "node", f"{format_milli(shape.cpu_milli)} cores", format_milli(cpu))
    if shape.memory_mib > (memory := max(kind.memory_mib for kind in kinds)):
        return _too_much("memory", "node", format_size(shape.memory_mib), format_size(memory))
    declared = {name for kind in kinds for name, _ in all_free(kind).resources}
    for name, count in shape.resources:
        if name not in declared:
            message = f'no node has the resource "{name}". A node spec declares it.'
            return Problem(f"{message} {suggestion(name, declared)}".strip(), "resources")
        if count > (offered := max(dict(all_free(kind).resources).get(name, 0) for kind in kinds)):
            return _too_much("resources", "node", f"{count} {name}", offered)
    # What is left may pass: a faulty device, a foreign process, or no one node with all of it.
    return None


def _too_much(field: str, holder: str, asked: str, maximum: object) -> Problem:
    return Problem(f"no {holder} has {asked} (the most is {maximum}). Ask for less.", field)
