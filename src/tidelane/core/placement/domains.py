"""A gang's nodes, from the tightest network domain that has room for it."""

from collections.abc import Sequence
from typing import TypeVar

from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.model.specs.workloads import WorkloadSpec

LEVELS = ("block", "rack", "leaf", "spine", "zone", "site")

Located = TypeVar("Located", bound=tuple[NodeInfo, *tuple[object, ...]])


def levels_for(state: ClusterState, spec: WorkloadSpec) -> list[str]:
    """Labels of the hierarchy, tightest first.

    A block is part of a rack in one fleet and many racks in another, so the order is not fixed:
    the label with more values is the tighter.
    """
    values = state.capacity.labels
    names = dict.fromkeys((spec.prefer_within, *LEVELS, spec.within))
    present = [name for name in names if name and values.get(name)]
    return sorted(present, key=lambda name: -len(values[name]))


def by_domain(found: Sequence[Located], label: str) -> list[list[Located]]:
    domains: dict[str, list[Located]] = {}
    for each in found:
        if (value := each[0].labels.get(label)) is not None:
            domains.setdefault(value, []).append(each)
    return list(domains.values())


def tightest(
    found: Sequence[Located], levels: Sequence[str], within: str | None, count: int
) -> list[Located]:
    """The nodes of the best domain for `count`, in the order to take them, or none."""
    if within:
        options = [tightest_level(domain, levels, count) for domain in by_domain(found, within)]
        roomy = [(level, len(nodes), nodes) for level, nodes in options if len(nodes) >= count]
        return min(roomy, key=lambda option: option[:2])[2] if roomy else []
    return tightest_level(found, levels, count)[1]


def tightest_level(
    found: Sequence[Located], levels: Sequence[str], count: int
) -> tuple[int, list[Located]]:
    for level, label in enumerate(levels):
        # The smallest domain that will do, so that larger ones stay whole for larger gangs.
        if roomy := [domain for domain in by_domain(found, label) if len(domain) >= count]:
            return level, _fewest_parts(min(roomy, key=len), levels[:level])
    return len(levels), _fewest_parts(found, levels)


def _fewest_parts(found: Sequence[Located], levels: Sequence[str]) -> list[Located]:
    if not levels:
        return list(found)
    parts = sorted(by_domain(found, levels[-1]), key=len, reverse=True)
    parts.append([each for each in found if levels[-1] not in each[0].labels])
    return [each for part in parts for each in _fewest_parts(part, levels[:-1])]
