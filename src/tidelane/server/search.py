"""Nodes, GPUs and workloads by their fields. A field that is none of these is a label."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, partial
from itertools import chain
from typing import Any, Generic, TypeVar

from tidelane.core.queries import Activity, ClusterState, GpuStatus, gpu_statuses, state_of
from tidelane.formats.query import QueryTerm, Value
from tidelane.model.errors import Refused, suggestion
from tidelane.model.hardware import Device, model_words
from tidelane.model.hosting import VIRTUAL_MACHINE_LABEL
from tidelane.model.records import Node, Workload
from tidelane.model.states import STAGE_RESOURCES, WorkloadState
from tidelane.model.team_views import Hit
from tidelane.model.units import GIB, WHOLE_GPU, counted, format_milli
from tidelane.server.node_status import node_status

T = TypeVar("T")
Field = Callable[[T], Iterable[Value]]
Gpu = tuple[Node, int]

_SYNONYMS = {"user": "owner", "is": "kind", "status": "state", "gpu": "model"}
_STATES = (
    *("ready", "idle", "draining", "closed", "silent"),
    *Activity,
    "faulty",
    *WorkloadState,
)
_GONE = GpuStatus(Activity.DOWN, "it has just left the fleet")
_words_of = cache(model_words)


@dataclass(frozen=True)
class SearchKind(Generic[T]):
    name: str
    items: Sequence[T]
    fields: Mapping[str, Field[T]]
    """The field without a name is what bare words are looked for in."""
    labels: Callable[[T], Iterable[tuple[str, str]]]
    hit: Callable[[T], Hit]

    def labelled(self, key: str, item: T) -> list[str]:
        return [value for name, value in self.labels(item) if name == key]


def kinds_of(state: ClusterState, finished: Sequence[Workload]) -> list[SearchKind[Any]]:
    return [_nodes(state), _gpus(state), _workloads(state, finished)]


def tests_of(
    kinds: Sequence[SearchKind[Any]], terms: Sequence[QueryTerm]
) -> Iterator[tuple[SearchKind[Any], Callable[[Any], bool]]]:
    """The kinds that have every field of the query, each with its test."""
    known = {"kind", *(name for kind in kinds for name in kind.fields)}
    named = [(_field_of(term), term) for term in terms]
    choices: dict[str, Sequence[str]] = {"kind": [kind.name for kind in kinds], "state": _STATES}
    for name, term in named:
        if name in choices and not any(map(term.accepts, choices[name])):
            raise Refused(f'"{term.text}" is no {name}. {suggestion(term.text, choices[name])}')
        near = [] if name in known else get_close_matches(name, known, n=1, cutoff=0.8)
        if near and not any(k.labelled(term.field, item) for k in kinds for item in k.items):
            raise Refused(f'there is no field or label "{term.field}". Did you mean "{near[0]}"?')
    named.sort(key=lambda pair: pair[0] == "state")  # It takes the longest to work out.
    for kind in kinds:
        checks: list[tuple[QueryTerm, Field[Any]]] = []
        for name, term in named:
            if not name and term.text.lower() in _STATES:
                checks.append((term, partial(_name_or_state, kind, term.text.lower())))
            elif name not in known:
                checks.append((term, partial(kind.labelled, term.field.removeprefix("label."))))
            elif name in kind.fields:
                checks.append((term, kind.fields[name]))
            elif name != "kind" or not term.holds([kind.name]):
                break
        else:
            yield kind, partial(_passes, checks)


def _field_of(term: QueryTerm) -> str:
    """As in a spec, `gpu` is a model or a count. No machine has as many as a 4090's name says."""
    name = term.field.lower()
    if name == "gpu" and (term.compares or re.fullmatch(r"\d{1,2}(\.\d+)?", term.text)):
        return "gpus"
    return _SYNONYMS.get(name, name)


def _name_or_state(kind: SearchKind[T], word: str, item: T) -> list[Value]:
    """A bare `idle` finds what is idle, as well as what has that in its name."""
    return [*kind.fields[""](item), *[word] * (word in kind.fields["state"](item))]


def _passes(checks: Sequence[tuple[QueryTerm, Field[T]]], item: T) -> bool:
    return all(term.holds(field(item)) for term, field in checks)


def _nodes(state: ClusterState) -> SearchKind[Node]:
    def states(node: Node) -> list[str]:
        empty = node_status(node).state == "ready" and not _present(state, node)
        return [node_status(node).state, *["idle"] * empty]

    def hit(node: Node) -> Hit:
        devices = node.hardware.devices
        models = ", ".join(dict.fromkeys(device.model for device in devices))
        gpus = f"{counted(len(devices), 'GPU')} {models}".strip()
        gpus += " (emulated)" * node.hardware.emulated
        summary = f"{gpus}; {counted(len(_present(state, node)), 'workload')}"
        labels = dict(node.hardware.labels)
        return Hit(
            "node", node.id, node.id, states(node)[-1], [node.id], node.pool, summary, labels
        )

    fields: dict[str, Field[Node]] = {
        **dict.fromkeys(("", "name", "node"), lambda node: [node.id]),
        "state": states,
        "pool": lambda node: filter(None, [node.pool]),
        "model": lambda node: _models(node.hardware.devices),
        "gpus": lambda node: [len(node.hardware.devices)],
        "cpu": lambda node: [node.hardware.cpu_milli / 1000],
        "memory": lambda node: [node.hardware.memory_mib],
        "gpu_memory": lambda node: {device.memory_mib for device in node.hardware.devices},
    }
    nodes = [state.nodes[name] for name in sorted(state.nodes)]
    return SearchKind("node", nodes, fields, lambda node: node.hardware.labels, hit)


def _gpus(state: ClusterState) -> SearchKind[Gpu]:
    def device(gpu: Gpu) -> Device:
        return gpu[0].hardware.devices[gpu[1]]

    @cache
    def statuses(name: str) -> dict[int, GpuStatus]:
        info = state.node_infos.get(name)
        return dict(enumerate(gpu_statuses(state, info))) if info else {}

    def status(gpu: Gpu) -> GpuStatus:
        return statuses(gpu[0].id).get(gpu[1], _GONE)

    def states(gpu: Gpu) -> Iterator[str]:
        """Its activity and, if it is out of use, the word for the cause."""
        yield (activity := status(gpu).activity)
        if device(gpu).fault:
            yield "faulty"
        elif activity in (Activity.DOWN, Activity.WITHHELD) and (gpu[0].closed or gpu[0].silent):
            yield node_status(gpu[0]).state

    def utilization(gpu: Gpu) -> list[float]:
        loads = state.device_loads.get(gpu[0].id, ())
        return [load.busy_milli / 10 for load in loads[gpu[1] : gpu[1] + 1]]

    def hit(gpu: Gpu) -> Hit:
        (node, index), card = gpu, device(gpu)
        name, users = f"{node.id}:{index}", ", ".join(w.name for w in _present(state, *gpu))
        facts = (
            f"{card.model} {card.memory_mib / GIB:.0f}GiB{' (emulated)' * node.hardware.emulated}"
        )
        summary = "; ".join(filter(None, (facts, users, card.fault or status(gpu).reason)))
        labels = dict(node.hardware.labels)
        return Hit("gpu", name, name, status(gpu).activity, [node.id], node.pool, summary, labels)

    fields: dict[str, Field[Gpu]] = {
        "": lambda gpu: [device(gpu).model],
        "name": lambda gpu: [f"{gpu[0].id}:{gpu[1]}"],
        "node": lambda gpu: [gpu[0].id],
        "state": states,
        "pool": lambda gpu: filter(None, [gpu[0].pool]),
        "model": lambda gpu: _words_of(device(gpu).model),
        "gpu_memory": lambda gpu: [device(gpu).memory_mib],
        "utilization": utilization,
    }
    nodes = (state.nodes[name] for name in sorted(state.nodes))
    gpus = [(node, index) for node in nodes for index in range(len(node.hardware.devices))]
    return SearchKind("gpu", gpus, fields, lambda gpu: gpu[0].hardware.labels, hit)


def _workloads(state: ClusterState, finished: Sequence[Workload]) -> SearchKind[Workload]:
    def nodes(workload: Workload) -> list[Node]:
        return [state.nodes[member.node] for member in state.members(workload.id)]

    def models(workload: Workload) -> Iterable[str]:
        held = [
            state.nodes[member.node].hardware.devices[index]
            for member in state.members(workload.id)
            for index in member.devices
        ]
        return _models(held) if held else workload.shape.models

    def gpus(workload: Workload) -> int | float:
        each = workload.shape.gpus * (workload.shape.milli or WHOLE_GPU)
        return format_milli(each * (len(state.members(workload.id)) or workload.spec.nodes.min))

    def labels(workload: Workload) -> Iterable[tuple[str, str]]:
        places = (node.hardware.labels for node in nodes(workload))
        return chain(workload.spec.labels.items(), workload.shape.selector, *places)

    def condition(workload: Workload) -> WorkloadState:
        """It may have changed, or ended, since the search began."""
        if current := state.workloads.get(workload.id):
            return state_of(state, current)
        return workload.outcome or WorkloadState.STOPPING

    def hit(w: Workload) -> Hit:
        places = list(dict.fromkeys(node.id for node in nodes(w)))
        pools = ", ".join(dict.fromkeys(node.pool for node in nodes(w) if node.pool))
        summary = f"{w.spec.type} in {w.spec.queue}, {counted(gpus(w), 'GPU')}"
        name = f"{w.owner}/{w.name}"
        return Hit("workload", w.id, name, condition(w), places, pools, summary, w.spec.labels)

    fields: dict[str, Field[Workload]] = {
        "": lambda w: [f"{w.owner}/{w.name} {w.spec.queue} {w.id}"],
        "name": lambda w: [w.name, w.spec.name],
        "id": lambda w: [w.id],
        "node": lambda w: [node.id for node in nodes(w)],
        "state": lambda w: [condition(w)],
        "pool": lambda w: [node.pool for node in nodes(w) if node.pool],
        "model": models,
        "gpus": lambda w: [gpus(w)],
        "cpu": lambda w: [w.shape.cpu_milli / 1000],
        "memory": lambda w: [w.shape.memory_mib],
        "owner": lambda w: [w.owner],
        "queue": lambda w: [w.spec.queue],
        "type": lambda w: [w.spec.type, *["vm"] * (VIRTUAL_MACHINE_LABEL in w.spec.labels)],
        "tier": lambda w: [w.spec.tier],
        "priority": lambda w: [w.spec.priority],
    }
    live = [workload for workload in state.workloads.values() if workload.finished_ns is None]
    return SearchKind("workload", [*live, *finished], fields, labels, hit)


def _models(devices: Iterable[Device]) -> set[str]:
    return {word for model in {device.model for device in devices} for word in _words_of(model)}


def _present(state: ClusterState, node: Node, index: int | None = None) -> list[Workload]:
    """The workloads on a node, or with memory on one of its GPUs."""
    info = state.node_infos.get(node.id)
    ids = {
        a.workload: None
        for a in (info.allocations.values() if info else ())
        if index is None or (index in a.devices and STAGE_RESOURCES[a.stage].now.gpu_memory)
    }
    return [state.workloads[id_] for id_ in ids]
