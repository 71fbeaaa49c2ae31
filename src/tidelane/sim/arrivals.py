"""Workloads with the time at which they come, and the jobs of a trace as such."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil
from typing import Any, NamedTuple

from tidelane.formats.traced_job import TracedJob
from tidelane.model.calendar import is_moment
from tidelane.model.errors import Problem, Refused
from tidelane.model.hardware import Hardware
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.specs.simulation import JobSimulation, ServiceSimulation, SimulationSpec
from tidelane.model.specs.workloads import JobSpec, WorkloadSpec
from tidelane.model.units import SECOND

log = logging.getLogger(__name__)

OWNER = "simulation"
USUAL_NODE_GPUS = 8


class Arrival(NamedTuple):
    at_ns: int
    name: str
    spec: WorkloadSpec
    """Equal jobs of a trace share one, whatever their names."""
    facts: JobSimulation | ServiceSimulation
    """What the scheduler is not told."""
    owner: str = OWNER


def check_can_be_simulated(job: JobSpec) -> None:
    if job.hold:
        raise Refused(Problem('nobody would release it. Write "begin: 2h" in its place.', "hold"))
    if job.exclusive:
        message = "the simulator does not size it. Give it all the gpu and cpu of a node."
        raise Refused(Problem(message, "exclusive"))
    if job.cron:
        message = "the simulator does not repeat jobs. Write one for each run, or give a trace."
        raise Refused(Problem(message, "cron"))
    if job.begin and is_moment(job.begin):
        raise Refused(Problem("a simulated job cannot wait for a date. Write a delay.", "begin"))


def traced_arrivals(
    jobs: Sequence[TracedJob], settings: SimulationSpec, nodes: dict[str, Hardware], taken: set[str]
) -> Iterator[Arrival]:
    per_node = max((len(node.devices) for node in nodes.values()), default=0) or USUAL_NODE_GPUS
    kinds: dict[tuple[float, str], tuple[JobSpec, JobSimulation]] = {}
    seen: Counter[float] = Counter()
    for number, job in enumerate(jobs):
        at_ns = round(job.submit_s * SECOND)
        if settings.until is not None and at_ns >= settings.until:
            if number < len(jobs) / 2:
                log.warning(
                    "%s: %d of its %d jobs come after `until`, and are left out. Time counts from "
                    "its earliest job. Raise `until`, or remove the early jobs.",
                    settings.jobs,
                    len(jobs) - number,
                    len(jobs),
                )
            return
        # Spread evenly over the jobs of each size, so that no size is spared by chance.
        seen[job.gpus] += 1
        part, nth = settings.jobs_without_offload, seen[job.gpus]
        marks = {"offload": "none"} if int(nth * part + 0.5) > int((nth - 1) * part + 0.5) else {}
        if (key := (job.gpus, repr({**job.fields, **marks}))) not in kinds:
            size = _size(job.gpus, per_node)
            kinds[key] = _kind({**size, **settings.job_defaults, **job.fields, **marks})
        spec, facts = kinds[key]
        name = re.sub(r"[^\w.@+-]", "_", job.name[:100]).lstrip(".@+-") or f"job-{number}"
        taken.add(name := f"{name}-{number}" if name in taken else name)
        facts = facts.model_copy(update={"duration": round(job.duration_s * SECOND)})
        yield Arrival(at_ns, name, spec, facts, job.owner or OWNER)


def _size(gpus: float, per_node: int) -> dict[str, Any]:
    """The fewest nodes, with equal parts on each. An odd total is rounded up."""
    nodes = ceil(gpus / per_node)
    return {"gpu": ceil(gpus / nodes), "nodes": nodes} if gpus > 1 else {"gpu": gpus or None}


def _kind(fields: dict[str, Any]) -> tuple[JobSpec, JobSimulation]:
    if isinstance(facts := fields.get("simulate") or {}, dict):
        facts = {**facts, "duration": "0s"}
    try:
        spec = parse_spec({**fields, "type": "job", "name": "job", "simulate": facts})
        assert isinstance(spec, JobSpec)
        check_can_be_simulated(spec)
    except Refused as refusal:
        problems = (replace(p, field=f"job_defaults.{p.field}") for p in refusal.problems)
        raise Refused(*problems) from None
    assert spec.simulate
    return spec.model_copy(update={"simulate": None}), spec.simulate
