"""Open nodes by class, and for each shape the classes that hold it, cheapest first.

Nothing is done when a node changes but to note its name. A search then files the noted nodes, and
prices only the classes that have appeared since that shape was last asked for.
"""

from bisect import insort
from collections.abc import Iterator, Set
from heapq import heappop, heappush

from tidelane.core.placement.request_mix import RequestMix
from tidelane.core.placement.scarcity import Scarcity
from tidelane.core.placement.scoring import NodeClass, NodeKind, Score
from tidelane.core.state.capacity import kind_of
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.resources import Free
from tidelane.model.hardware import Hardware, Pairs
from tidelane.model.records import Node
from tidelane.model.shape import Shape

MAX_SELECTORS = 32
MAX_SHAPES = 1024

Entry = tuple[float, int, NodeClass, Score]


class Ranking:
    __slots__ = ("entries", "listed", "read")

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.listed: set[int] = set()
        self.read = 0


class NodeIndex:
    """Covers the nodes that match one selector."""

    def __init__(self, state: ClusterState, mix: RequestMix, selector: Pairs) -> None:
        self._state, self._selector = state, selector
        self._mix = mix
        self._waste = self._mix.waste()
        self.changed = dict.fromkeys(state.node_infos)
        self.free_milli = 0
        self._kinds: dict[tuple[Hardware, int, float], NodeKind] = {}
        self._kind_of: dict[str, tuple[Node, NodeKind | None]] = {}
        self._classes: dict[tuple[NodeKind, Free, int], NodeClass] = {}
        self._class_of: dict[str, NodeClass] = {}
        self._appeared: list[NodeClass] = []
        self._rankings: dict[Shape, Ranking] = {}
        self._scarcity = Scarcity()
        self._made = 0

    def classes(self) -> list[NodeClass]:
        self.refresh()
        return [each for each in self._classes.values() if each.infos]

    def holds(self, shape: Shape) -> bool:
        return bool(self._ranking(shape).entries)

    def holds_among(self, shape: Shape, names: Set[str]) -> bool:
        entries = self._ranking(shape).entries
        return any(not each.infos.keys().isdisjoint(names) for _, _, each, _ in entries)

    def scores(self, shape: Shape) -> Iterator[tuple[NodeClass, Score]]:
        """The state must not change while this is read."""
        entries = self._ranking(shape).entries
        if entries:
            self._scarcity.look(self.free_milli)
        dearer: list[Entry] = []
        for price, number, each, score in entries:
            if not each.infos:
                continue
            while dearer and dearer[0][0] < price:
                yield heappop(dearer)[2:]
            if each.whole:
                price += self._scarcity.surcharge(each.kind.family)
                heappush(dearer, (price, number, each, score))
            else:
                yield each, score
        while dearer:
            yield heappop(dearer)[2:]

    def refresh(self) -> None:
        families = len(self._scarcity.kinds)
        for name in self.changed:
            self._file(name)
        self.changed.clear()
        waste = self._mix.waste()
        if waste is not self._waste or len(self._rankings) > MAX_SHAPES:
            self._waste, families = waste, -1
            self._start_over(keep_prices=False)
        elif len(self._appeared) > 16 * len(self._class_of) + 4096:
            self._start_over(keep_prices=True)
        if families != len(self._scarcity.kinds):
            self._scarcity.learn(waste)

    def _ranking(self, shape: Shape) -> Ranking:
        self.refresh()
        ranking = self._rankings.get(shape) or self._rankings.setdefault(shape, Ranking())
        entries, listed = ranking.entries, ranking.listed
        if ranking.read < len(self._appeared):
            for each in self._appeared[ranking.read :]:
                if (
                    each.infos
                    and each.number not in listed
                    and (score := each.score(shape, self._waste))
                ):
                    listed.add(each.number)
                    insort(entries, (score.price, each.number, each, score))
            ranking.read = len(self._appeared)
        while entries and not entries[0][2].infos:
            listed.remove(entries.pop(0)[1])
        return ranking

    def _file(self, name: str) -> None:
        info = self._state.node_infos.get(name)
        old, new = self._class_of.get(name), info and self._class_for(info)
        if new is old:
            return
        if old:
            del old.infos[name], self._class_of[name]
            self.free_milli -= old.free_milli
            if old.whole:
                self._scarcity.empty_nodes[old.kind.family] -= 1
        if info and new:
            if not new.infos:
                self._appeared.append(new)
            new.infos[name], self._class_of[name] = info, new
            self.free_milli += new.free_milli
            if new.whole:
                self._scarcity.empty_nodes[new.kind.family] += 1
        elif not info:
            self._kind_of.pop(name, None)

    def _class_for(self, info: NodeInfo) -> NodeClass | None:
        known = self._kind_of.get(info.node.id)
        if known is None or known[0] is not info.node:
            known = self._kind_of[info.node.id] = info.node, self._kind_for(info)
        if (kind := known[1]) is None:
            return None
        free = info.free
        if kind.uniform:
            free = Free(tuple(sorted(free[0])), free[1], free[2], free[3])
        key = kind, free, len(info.hot)
        if (found := self._classes.get(key)) is None:
            self._made += 1
            found = self._classes[key] = NodeClass(self._made, *key)
        return found

    def _kind_for(self, info: NodeInfo) -> NodeKind | None:
        if not info.open or not info.matches(self._selector):
            return None
        key = kind_of(info.node.hardware), info.node.expires_ns, info.borrowed
        if key not in self._kinds:
            kind = self._kinds[key] = NodeKind(*key)
            self._scarcity.kinds.setdefault(kind.family, kind)
        return self._kinds[key]

    def _start_over(self, keep_prices: bool) -> None:
        if not keep_prices or len(self._classes) > 4 * len(self._class_of) + 4096:
            self._classes = {key: each for key, each in self._classes.items() if each.infos}
            used = {kind for _, kind in self._kind_of.values()}
            self._kinds = {key: kind for key, kind in self._kinds.items() if kind in used}
        self._appeared = [each for each in self._classes.values() if each.infos]
        self._rankings.clear()
        if not keep_prices:
            for each in self._appeared:
                each.forget_prices()


class NodeIndexes:
    def __init__(self, state: ClusterState) -> None:
        self._state, self._mix = state, RequestMix(state)
        self._by_selector: dict[Pairs, NodeIndex] = {}

    def __getitem__(self, selector: Pairs) -> NodeIndex:
        if (index := self._by_selector.get(selector)) is None:
            if len(self._by_selector) >= MAX_SELECTORS:
                oldest = self._by_selector.pop(next(key for key in self._by_selector if key))
                del self._state.change_logs[oldest]
            index = self._by_selector[selector] = NodeIndex(self._state, self._mix, selector)
            self._state.change_logs[index] = index.changed
        return index
