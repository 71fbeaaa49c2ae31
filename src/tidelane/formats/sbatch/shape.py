"""Slurm's many ways to count nodes, tasks, GPUs, CPUs and memory, into amounts per node."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from tidelane.batch.plan import spread
from tidelane.formats.hostlists import expand
from tidelane.formats.sbatch.options import Option, last_of
from tidelane.formats.slurm_units import parse_memory
from tidelane.model.specs.batch import MAX_TASKS
from tidelane.model.units import counted

T = TypeVar("T")
USUAL_GPUS_PER_NODE = 8
"""For a script that counts only its total. Slurm knows its nodes, and a dry run does not."""
_GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-task")


@dataclass(frozen=True)
class SbatchShape:
    nodes: int
    tasks: int
    tasks_per_node: int
    """As given, or 0."""
    gpu_model: str
    gpus: int
    gpus_per_task: int
    cpus: int
    cpus_per_task: int
    memory_mib: int
    resources: dict[str, int]


def read(option: Option, parse: Callable[[str], T]) -> T:
    try:
        return parse(option.value)
    except ValueError as error:
        raise option.refuse(str(error)) from None


def shape_of(options: Mapping[str, Option], warnings: list[str]) -> SbatchShape:
    def count(*names: str) -> int:
        return read(option, _count) if (option := last_of(options, *names)) else 0

    resources, gpus = _generic_resources(options)
    models = {model for model, _ in gpus.values() if model}
    if len(models) > 1:
        option = last_of(options, "gres", *gpus)
        assert option
        raise option.refuse(f"it mixes {' and '.join(sorted(models))} GPUs. Ask for one model.")
    total, per_node, per_task = (gpus.get(n, ("", 0))[1] for n in _GPU_OPTIONS)
    nodes = _least_nodes(options["nodes"], warnings) if "nodes" in options else 0
    if not nodes and "nodelist" in options:
        nodes = len(set(read(options["nodelist"], expand)))
    tasks, tasks_per_node = count("ntasks"), count("ntasks-per-node", "tasks-per-node")
    if per_gpu := count("ntasks-per-gpu"):
        total = total or per_node * (nodes or 1) or -(-(tasks or 1) // per_gpu)
        tasks = tasks or total * per_gpu
    if per_task and total and not tasks:
        tasks = max(total // per_task, 1)
    if nodes > tasks > 0:
        warnings.append(f"{counted(tasks, 'task')} cannot fill {nodes} nodes; using {tasks}.")
        nodes = tasks
    if not nodes and tasks and tasks_per_node:
        nodes = -(-tasks // tasks_per_node)
    elif not nodes and total and per_node:
        nodes = -(-total // per_node)
    elif not nodes:
        wanted = total or per_task * tasks
        whole_tasks = USUAL_GPUS_PER_NODE - USUAL_GPUS_PER_NODE % (per_task or 1) or per_task
        nodes = min(-(-wanted // (per_node or whole_tasks)) or 1, tasks or MAX_TASKS)
        if nodes > 1:
            warnings.append(f"spreading {wanted} GPUs over {nodes} nodes. Add --nodes to choose.")
    tasks = tasks or nodes * (tasks_per_node or 1)
    if tasks > min(nodes * (tasks_per_node or tasks), MAX_TASKS):
        option = last_of(
            options, "ntasks", "ntasks-per-node", "tasks-per-node", "ntasks-per-gpu", "gpus"
        )
        assert option
        limit = (
            f"{counted(nodes, 'node')} of {tasks_per_node}"
            if tasks <= MAX_TASKS
            else f"the limit of {MAX_TASKS}"
        )
        raise option.refuse(f"{tasks} tasks are more than {limit}. Ask for fewer.")
    max_tasks = max(spread(tasks, nodes, tasks_per_node))
    node_gpus = max(per_node, per_task * max_tasks) or total // nodes
    if total and total != (per_task * tasks if per_task and not per_node else node_gpus * nodes):
        option = options.get("gpus") or options["ntasks-per-gpu"]
        raise option.refuse(
            f"{counted(total, 'GPU')} in all do not match {counted(nodes, 'node')} with "
            f"{node_gpus} each. Every node gets the same number: use --gpus-per-node."
        )
    if per_gpu == 1 and tasks == total:
        per_task = 1
    elif per_gpu:
        warnings.append("--ntasks-per-gpu: every task sees all of its node's GPUs.")
    cpus = count("cpus-per-task") * max_tasks or count("cpus-per-gpu") * node_gpus
    cpus = max(cpus, count("mincpus"))
    memory_mib = 0
    for name, times in (
        ("mem", 1),
        ("mem-per-cpu", cpus or max_tasks),
        ("mem-per-gpu", node_gpus),
    ):
        if name in options:
            memory_mib = read(options[name], parse_memory) * times
            if not memory_mib:
                warnings.append(f"--{name} comes to 0, so no memory is booked.")
    for name, wanted in read(options["licenses"], _licenses) if "licenses" in options else ():
        resources[name] = -(-wanted // nodes)
        if wanted % nodes:
            warnings.append(f"--licenses: booking {resources[name]} {name} on each of its nodes.")
    return SbatchShape(
        nodes=nodes,
        tasks=tasks,
        tasks_per_node=tasks_per_node,
        gpu_model=min(models, default=""),
        gpus=node_gpus,
        gpus_per_task=per_task,
        cpus=cpus,
        cpus_per_task=count("cpus-per-task"),
        memory_mib=memory_mib,
        resources=resources,
    )


def _generic_resources(
    options: Mapping[str, Option],
) -> tuple[dict[str, int], dict[str, tuple[str, int]]]:
    """What is not a GPU; and the model and count of each GPU option, with --gres as per node."""
    resources, gpus = {}, {}
    for option in options.values():
        if option.name in _GPU_OPTIONS:
            gpus[option.name] = read(option, _gpus)
        elif option.name == "gres" and option.value.lower() not in ("", "none"):
            parts = [
                part.removeprefix("gres:").removeprefix("gres/") for part in option.value.split(",")
            ]
            names = [part.partition(":")[0].lower() for part in parts]
            if names.count("gpu") > 1 or {"mps", "shard"} & set(names):
                raise option.refuse("ask for whole GPUs of one model, like gpu:h100:8.")
            for name, part in zip(names, parts, strict=True):
                model, count = read(
                    Option("gres", part.partition(":")[2] or "1", option.place), _gres
                )
                if name == "gpu":
                    gpus["gpus-per-node"] = model, count
                else:
                    resources[name] = count
    return resources, gpus


def _licenses(text: str) -> list[tuple[str, int]]:
    parts = [re.fullmatch(r"(\w[\w.@+-]*)(?:[:*](\d{1,6}))?", part) for part in text.split(",")]
    if not all(parts):
        raise ValueError(f"{text[:40]!r} is not a list of licenses. Write it like matlab:2,ansys.")
    return [(part[1].lower(), int(part[2] or 1)) for part in parts if part]


def _count(text: str) -> int:
    if not re.fullmatch(r"\+?0*[1-9]\d{0,4}", text):
        raise ValueError(f"{text[:40]!r} is not a count. Write a whole number from 1 to 99999.")
    return int(text)


def _gpus(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"(?:([\w.+-]+):)?(\d{1,6})", text)):
        raise ValueError(f"{text[:40]!r} is not a count of GPUs of one model. Write 8 or h100:8.")
    return (match[1] or "").upper(), int(match[2])


def _gres(text: str) -> tuple[str, int]:
    """A model alone means one of it."""
    return _gpus(f"{text}:1" if re.fullmatch(r"[A-Za-z][\w.+-]*", text) else text)


def _least_nodes(option: Option, warnings: list[str]) -> int:
    min_nodes, dash, max_nodes = option.value.partition("-")
    nodes = read(Option(option.name, min_nodes, option.place), _count)
    if dash and (limit := read(Option(option.name, max_nodes, option.place), _count)) != nodes:
        if limit < nodes:
            raise option.refuse(f"{option.value} runs backwards. Write {limit}-{nodes}.")
        warnings.append(f"--nodes={option.value}: using {nodes}, since a script cannot resize.")
    return nodes
