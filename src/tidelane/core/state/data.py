"""The data sets, which nodes hold them, and what it takes to bring them to a site."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.store import StateStore
from tidelane.model.data import Copy, CopyStage
from tidelane.model.hardware import Pairs
from tidelane.model.records import Declaration
from tidelane.model.specs.dataset import SITE_LABEL, DatasetSpec, Source
from tidelane.model.specs.node_choice import SITE_IN
from tidelane.model.units import GIB, SECOND

NEARBY_MIB_PER_S = 1000
"""The speed that is expected of a source at the node's own site."""


class Transfer(NamedTuple):
    """What moving data takes. The cheaper one sorts first, and then the quicker."""

    price_micro: int = 0
    duration_ns: int = 0
    mib: int = 0


def transfer_from(source: Source, mib: int, site: str | None) -> Transfer:
    if site is not None and source.site == site:
        return Transfer(0, mib * SECOND // NEARBY_MIB_PER_S, mib)
    return Transfer(mib * source.price // GIB, mib * SECOND // source.speed, mib)


def nearest_first(dataset: DatasetSpec, site: str | None) -> list[str]:
    """The keys of its sources, in the order in which a node of that site tries them."""
    sources = dataset.by_key
    return sorted(sources, key=lambda key: transfer_from(sources[key], dataset.size, site))


class DataCatalog:
    def __init__(self, store: StateStore) -> None:
        self.datasets = {spec.name: spec for spec in store.declared(DatasetSpec)}
        self.copies = store.table(Copy)
        self._by_node: dict[str, dict[str, Copy]] = {}
        self._by_dataset: dict[str, dict[str, Copy]] = {}
        self.done_mib: dict[str, int] = {}
        """How far each fetch has come. It is reported, and not journaled."""
        for copy in self.copies.values():
            self._index_copy(None, copy)
        store.watch(Declaration, self._index_dataset)
        store.watch(Copy, self._index_copy)

    def on_node(self, node: str) -> list[Copy]:
        return list(self._by_node.get(node, {}).values())

    def of_dataset(self, name: str) -> list[Copy]:
        return list(self._by_dataset.get(name, {}).values())

    def is_current(self, copy: Copy) -> bool:
        return copy.dataset in self.datasets and copy.key in self.datasets[copy.dataset].by_key

    def current(self, dataset: DatasetSpec, node: str) -> Iterator[Copy]:
        """A node has several only when its nearer sources have failed."""
        if copies := self._by_node.get(node):
            yield from (copies[key] for key in dataset.by_key if key in copies)

    def ready(self, dataset: DatasetSpec, node: str) -> Copy | None:
        return next((c for c in self.current(dataset, node) if c.stage is CopyStage.READY), None)

    def lacking(self, names: Iterable[str], info: NodeInfo) -> list[str]:
        """Those that work on this node could not read now."""
        site, node = info.labels.get(SITE_LABEL), info.node.id
        return [
            name
            for name in names
            if not (
                (it := self.datasets.get(name)) and (self.ready(it, node) or it.folder_at(site))
            )
        ]

    def site_terms(self, names: Iterable[str]) -> Pairs:
        """The terms of a selector that keep work at the sites where it can use these."""
        bound = [
            self.datasets[n].usable_sites if n in self.datasets else frozenset() for n in names
        ]
        if not (limits := [sites for sites in bound if sites is not None]):
            return ()
        return ((SITE_IN, f",{','.join(sorted(frozenset.intersection(*limits)))},"),)

    def transfer(self, names: Iterable[str], site: str | None, node: str = "") -> Transfer | None:
        """What one node of a site would fetch, beyond what `node` has or is fetching.

        None if one of them is bound to other sites, or lives only in their folders.
        """
        parts = [Transfer()]
        for dataset in map(self.datasets.get, names):
            if not dataset or not (dataset.usable_sites is None or site in dataset.usable_sites):
                return None
            ordered = any(c.stage is not CopyStage.FAILED for c in self.current(dataset, node))
            if not (ordered or dataset.folder_at(site)):
                sources = dataset.by_key.values()
                parts.append(min(transfer_from(each, dataset.size, site) for each in sources))
        return Transfer(*map(sum, zip(*parts, strict=True)))

    def _index_dataset(self, before: Declaration | None, after: Declaration | None) -> None:
        if after and isinstance(after.spec, DatasetSpec):
            self.datasets[after.spec.name] = after.spec
        elif before and isinstance(before.spec, DatasetSpec):
            del self.datasets[before.spec.name]

    def _index_copy(self, before: Copy | None, after: Copy | None) -> None:
        if after:
            self._by_node.setdefault(after.node, {})[after.key] = after
            self._by_dataset.setdefault(after.dataset, {})[after.id] = after
        elif before:
            self.done_mib.pop(before.id, None)
            _discard(self._by_node, before.node, before.key)
            _discard(self._by_dataset, before.dataset, before.id)


def _discard(groups: dict[str, dict[str, Copy]], group: str, key: str) -> None:
    del groups[group][key]
    if not groups[group]:
        del groups[group]
