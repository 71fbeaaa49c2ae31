"""Copies by node and by data set, so that no question about data has to walk over the fleet."""

from collections import defaultdict

from tidelane.model.data import Copy, CopyStage


class CopyIndex:
    """Its tables are read with `get`, so that asking adds nothing to them."""

    def __init__(self) -> None:
        self.by_node: dict[str, dict[str, Copy]] = defaultdict(dict)
        self.by_dataset: dict[str, dict[str, Copy]] = defaultdict(dict)
        self.unsettled: dict[str, Copy] = {}
        """Those that are not ready, or are of an earlier version."""
        self._current: dict[tuple[str, CopyStage], dict[str, dict[str, Copy]]] = defaultdict(dict)

    def nodes(self, dataset: str, stage: CopyStage) -> dict[str, dict[str, Copy]]:
        """Those with copies of its current version in that stage, each with these by their key."""
        return self._current.get((dataset, stage), {})

    def add(self, copy: Copy, is_current: bool) -> None:
        self.by_node[copy.node][copy.key] = self.by_dataset[copy.dataset][copy.id] = copy
        if is_current:
            self._current[copy.dataset, copy.stage].setdefault(copy.node, {})[copy.key] = copy
        if not (is_current and copy.stage is CopyStage.READY):
            self.unsettled[copy.id] = copy

    def remove(self, copy: Copy) -> None:
        self.unsettled.pop(copy.id, None)
        _discard(self.by_node, copy.node, copy.key)
        _discard(self.by_dataset, copy.dataset, copy.id)
        _discard(self.nodes(copy.dataset, copy.stage), copy.node, copy.key)


def _discard(groups: dict[str, dict[str, Copy]], group: str, key: str) -> None:
    if groups.get(group, {}).pop(key, None) and not groups[group]:
        del groups[group]
