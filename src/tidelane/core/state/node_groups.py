"""Open nodes counted by what they have free, for explaining why work waits.

The scheduler has indexes of its own. It never reads this one, so no question can change a decision.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from tidelane.core.state.capacity import kind_of
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.resources import Free
from tidelane.model.hardware import Hardware, Pairs

MAX_SELECTORS = 32

ChangeLog = dict[str, None]
"""The nodes that have changed since its reader last emptied it."""


class NodeGroup(NamedTuple):
    hardware: Hardware
    expires_ns: int
    free: Free
    domain: str | None
    """Its value of the label that was asked about."""


class _View(NamedTuple):
    group_of: dict[str, NodeGroup]
    sizes: Counter[NodeGroup]


class NodeGroups:
    def __init__(self, infos: dict[str, NodeInfo], change_logs: dict[object, ChangeLog]) -> None:
        self._infos, self._change_logs = infos, change_logs
        self._views: dict[tuple[Pairs, str | None], _View] = {}
        self._as_of = (0, 0)
        self._answers: dict[Hashable, Any] = {}

    def remembered(self, now_ns: int, swaps: int) -> dict[Hashable, Any]:
        """A place for answers that hold until the time or a record changes."""
        if self._as_of != (now_ns, swaps):
            self._as_of, self._answers = (now_ns, swaps), {}
        return self._answers

    def matching(self, selector: Pairs, label: str | None) -> Counter[NodeGroup]:
        if (key := (selector, label)) not in self._views:
            if len(self._views) >= MAX_SELECTORS:
                del self._views[oldest := next(iter(self._views))], self._change_logs[self, oldest]
            self._views[key] = _View({}, Counter())
            self._change_logs[self, key] = dict.fromkeys(self._infos)
        (group_of, sizes), changed = self._views[key], self._change_logs[self, key]
        for name in changed:
            if old := group_of.pop(name, None):
                sizes[old] -= 1
                if not sizes[old]:
                    del sizes[old]
            if (info := self._infos.get(name)) and info.open and info.matches(selector):
                node, domain = info.node, info.labels.get(label) if label else None
                group = NodeGroup(kind_of(node.hardware), node.expires_ns, info.free, domain)
                group_of[name] = group
                sizes[group] += 1
        changed.clear()
        return sizes

    def among(self, names: Iterable[str], selector: Pairs, label: str | None) -> Counter[NodeGroup]:
        """The part of `matching` that these nodes are."""
        self.matching(selector, label)
        group_of = self._views[selector, label].group_of
        return Counter(group_of[name] for name in names if name in group_of)
