"""Choosing Mesos agents for nodes, and the resources of their offers that each task takes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tidelane.model.specs.pool_mesos import MesosPoolSpec
from tidelane.model.units import DAY, NEVER
from tidelane.pools.mesos.master import Json

_UNITS = {"gpus": "GPUs", "cpus": "CPUs", "mem": "MiB of memory"}


class Slot(NamedTuple):
    """Room for one node."""

    offers: Sequence[Json]
    """All that are held of its Mesos agent. They are accepted together."""
    resources: list[Json]


def needs_of(spec: MesosPoolSpec) -> dict[str, int]:
    """In thousandths, which is the precision of Mesos's scalars."""
    gpus = spec.gpu.count if spec.gpu else 0
    needs = {"gpus": gpus * 1000, "cpus": spec.cpu or 0, "mem": (spec.memory or 0) * 1000}
    return {name: milli for name, milli in needs.items() if milli}


def attributes_of(described: Json) -> dict[str, str]:
    """Those with one value. Mesos reads `rack:7` as a number and `rack:r7` as text."""
    return {
        each["name"]: each["text"]["value"] if "text" in each else f"{each['scalar']['value']:.15g}"
        for each in described.get("attributes", ())
        if "text" in each or "scalar" in each
    }


def slots_in(offers: Iterable[Json], spec: MesosPoolSpec, now_ns: int) -> list[Slot]:
    """The agents with the most room come first, so that a gang spans few of them."""
    by_agent = defaultdict(list)
    for offer in offers:
        if _has_attributes(offer, spec) and not _meets_maintenance(offer, spec, now_ns):
            by_agent[offer["agent_id"]["value"]].append(offer)
    rooms = (_divide(held, needs_of(spec)) for held in by_agent.values())
    return [slot for room in sorted(rooms, key=len, reverse=True) for slot in room]


def why_none_fits(agents: Sequence[Json], spec: MesosPoolSpec) -> str:
    """Empty if some agent would be large enough, were it idle."""
    if not agents:
        return "Mesos has no agents."
    totals = [
        _totals(agent.get("total_resources", ()))
        for agent in agents
        if _has_attributes(agent["agent_info"], spec)
    ]
    if not totals:
        wanted = ", ".join(f"{name}:{value}" for name, value in spec.attributes.items())
        return f"no Mesos agent has the attributes {wanted}. Correct attributes."
    for name, milli in needs_of(spec).items():
        if (most := max(total[name] for total in totals)) < milli:
            return (
                f"no Mesos agent that it can use has {milli / 1000:.15g} {_UNITS[name]} "
                f"(the most is {most / 1000:.15g}). Lower gpu, cpu or memory."
            )
        totals = [total for total in totals if total[name] >= milli]
    return ""


def _has_attributes(described: Json, spec: MesosPoolSpec) -> bool:
    return spec.attributes.items() <= attributes_of(described).items()


def _meets_maintenance(offer: Json, spec: MesosPoolSpec, now_ns: int) -> bool:
    if not (window := offer.get("unavailability")):
        return False
    start_ns = int(window["start"]["nanoseconds"])
    end_ns = start_ns + int(window.get("duration", {}).get("nanoseconds", NEVER))
    return start_ns < now_ns + (spec.max_duration or DAY) and now_ns < end_ns


def _divide(offers: Sequence[Json], needs: dict[str, int]) -> list[Slot]:
    """A task names each resource as it was offered. What is reserved for the role goes first."""
    offered = [each for offer in offers for each in offer["resources"] if each["name"] in needs]
    offered.sort(key=lambda each: each.get("role", "*") == "*")
    left, totals = [_milli(each) for each in offered], _totals(offered)
    slots = []
    for _ in range(min(totals[name] // milli for name, milli in needs.items())):
        lacking, resources = dict(needs), []
        for index, each in enumerate(offered):
            if taken := min(left[index], lacking[each["name"]]):
                left[index] -= taken
                lacking[each["name"]] -= taken
                resources.append(each | {"scalar": {"value": taken / 1000}})
        slots.append(Slot(offers, resources))
    return slots


def _totals(resources: Iterable[Json]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for each in resources:
        totals[each["name"]] += _milli(each)
    return totals


def _milli(resource: Json) -> int:
    return round(float(resource.get("scalar", {}).get("value", 0)) * 1000)
