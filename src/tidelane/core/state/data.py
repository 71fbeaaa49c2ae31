"""The data sets, which nodes hold them, and what it takes to bring them to a site."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from typing import NamedTuple

from tidelane.core.state.copy_index import CopyIndex
from tidelane.core.state.fetch_failures import STRIKES, FetchFailures
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.store import StateStore
from tidelane.model.data import Copy, CopyStage
from tidelane.model.hardware import Pairs
from tidelane.model.records import Declaration, Workload
from tidelane.model.specs.dataset import SITE_LABEL, DatasetSpec, Source
from tidelane.model.specs.node_choice import SITE_IN
from tidelane.model.units import GIB, NEVER, SECOND

NEARBY_MIB_PER_S = 1000
"""The speed that is expected of a source at the node's own site."""
MAX_REMEMBERED = 4096

NodeTest = Callable[[NodeInfo], bool]


class Transfer(NamedTuple):
    """What moving data takes. The cheaper one sorts first, and then the quicker."""

    price_micro: int = 0
    duration_ns: int = 0
    mib: int = 0


class Distance(NamedTuple):
    """How far a node is from a workload's data. The nearer one sorts first."""

    struck_out: int
    transfer: Transfer
    from_scratch: bool
    """It has no failed attempt to go on from."""

    @property
    def is_free(self) -> bool:
        return not (self.struck_out or self.transfer.price_micro)


class _Assumption(NamedTuple):
    workload: str
    has_it: NodeTest
    among: Set[str] | None


_OUT_OF_REACH = Transfer(NEVER, NEVER, NEVER)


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
        self.copies, self._index = store.table(Copy), CopyIndex()
        self.unsettled, self._nodes = self._index.unsettled, store.nodes
        self.failures = FetchFailures()
        self.done_mib: dict[str, int] = {}
        """How far each fetch has come. It is reported, and not journaled."""
        self.wanted_ahead: set[str] = set()
        """The data sets of running jobs that are about to move."""
        self.changes = 0
        self._assumed: _Assumption | None = None
        self._transfers: dict[tuple[tuple[str, ...], tuple[str, ...], str | None], Transfer] = {}
        for copy in self.copies.values():
            self._index_copy(None, copy)
        store.watch(Declaration, self._index_dataset)
        store.watch(Copy, self._index_copy)

    def on_node(self, node: str) -> list[Copy]:
        return list(self._index.by_node.get(node, {}).values())

    def of_dataset(self, name: str) -> list[Copy]:
        return list(self._index.by_dataset.get(name, {}).values())

    def is_current(self, copy: Copy) -> bool:
        return copy.dataset in self.datasets and copy.key in self.datasets[copy.dataset].by_key

    def has(self, node: str, dataset: str, stage: CopyStage) -> bool:
        """Whether it has a copy of the current version in that stage."""
        return node in self._index.nodes(dataset, stage)

    def lacking(self, names: Iterable[str], info: NodeInfo) -> list[str]:
        """Those that work on this node could not read now."""
        site, node, datasets = info.labels.get(SITE_LABEL), info.node.id, self.datasets
        return [
            name
            for name in names
            if node not in self._index.nodes(name, CopyStage.READY)
            and not (name in datasets and datasets[name].folder_at(site))
        ]

    def nodes_with_all(self, names: Sequence[str], *stages: CopyStage) -> Set[str] | None:
        """No other node has all of these. None if folders may stand in for every one.

        The answer may be a view, which follows later changes to copies.
        """
        cached = [n for n in names if not (n in self.datasets and self.datasets[n].folders)]
        if len(cached) == len(stages) == 1:
            return self._index.nodes(cached[0], stages[0]).keys()
        sets = [self.nodes_with_any([name], *stages) for name in cached]
        return set.intersection(*sets) if sets else None

    def nodes_with_any(self, names: Iterable[str], *stages: CopyStage) -> set[str]:
        return set[str]().union(*(self._index.nodes(n, stage) for n in names for stage in stages))

    def fetching(self, workload: Workload) -> list[Copy]:
        """Not on closed or silent nodes, for which nobody should wait."""
        return [
            copy
            for name in workload.spec.data
            for node, copies in self._index.nodes(name, CopyStage.FETCHING).items()
            if not (self._nodes[node].closed or self._nodes[node].silent)
            for copy in copies.values()
        ]

    def fetching_nodes(self, workload: Workload) -> set[str]:
        return {copy.node for copy in self.fetching(workload)}

    def is_moving(self, copy: Copy) -> bool:
        """After a failure, a fetch is trusted only once it has got somewhere."""
        return bool(self.done_mib.get(copy.id)) or not self.failures.latest([copy.key])

    def failure_of(self, names: Iterable[str]) -> str:
        named = filter(None, map(self.datasets.get, names))
        return self.failures.latest(key for dataset in named for key in dataset.by_key)

    def admits(self, workload: Workload, info: NodeInfo) -> bool:
        if (assumed := self._assumed) and assumed.workload == workload.id:
            return assumed.has_it(info)
        return not self.lacking(workload.spec.data, info)

    def admitted_among(self, workload: Workload) -> Set[str] | None:
        """The only nodes that `admits` need be asked about; None for all."""
        if (assumed := self._assumed) and assumed.workload == workload.id:
            return assumed.among
        return self.nodes_with_all(workload.spec.data, CopyStage.READY)

    @contextmanager
    def assuming(
        self, workload: Workload, has_it: NodeTest, among: Set[str] | None = None
    ) -> Iterator[None]:
        """For dry runs: the nodes that pass, and no others, count as having the workload's data."""
        outer, self._assumed = self._assumed, _Assumption(workload.id, has_it, among)
        try:
            yield
        finally:
            self._assumed = outer

    def is_assumed(self, workload: Workload) -> bool:
        return self._assumed is not None and self._assumed.workload == workload.id

    def cached_mib(self, names: Iterable[str], info: NodeInfo) -> int:
        """The room that these take in a node's cache."""
        site, named = info.labels.get(SITE_LABEL), filter(None, map(self.datasets.get, names))
        return sum(dataset.size for dataset in named if not dataset.folder_at(site))

    def fits_in_cache(self, names: Iterable[str], info: NodeInfo) -> bool:
        return self.cached_mib(names, info) <= info.node.hardware.cache_mib

    def is_worth_a_node(self, workload: Workload, now_ns: int, info: NodeInfo) -> bool:
        """Whether its data fits the node's cache, and has not kept failing to reach that site."""
        site = info.labels.get(SITE_LABEL)
        for name in self.lacking(workload.spec.data, info):
            if all(
                self.failures.keeps_failing(key, site, now_ns)
                and not self.done_mib.get(f"{info.node.id}/{key}")
                for key in self.datasets[name].by_key
            ):
                return False
        return self.fits_in_cache(workload.spec.data, info)

    def site_terms(self, names: Iterable[str]) -> Pairs:
        """The terms of a selector that keep work at the sites where it can use these."""
        sites = None
        for name in names:
            usable = self.datasets[name].usable_sites if name in self.datasets else frozenset()
            if usable is not None:
                sites = usable if sites is None else sites & usable
        return () if sites is None else ((SITE_IN, f",{','.join(sorted(sites))},"),)

    def distance(self, workload: Workload, info: NodeInfo) -> Distance:
        names, node, strikes = workload.spec.data, info.node.id, 0
        transfer = self._transfer(names, info.labels.get(SITE_LABEL), node)
        for name in names if transfer.mib else ():
            if failed := self._index.nodes(name, CopyStage.FAILED).get(node):
                strikes += sum(copy.attempt + 1 for copy in failed.values())
        return Distance(strikes // STRIKES, transfer, not strikes)

    def nearest_bare(self, workload: Workload, sites: Iterable[str | None]) -> Distance:
        """The least distance of a node at these sites that has no copy of any of its data."""
        return Distance(0, min(self._transfer(workload.spec.data, site) for site in sites), True)

    def transfer(self, names: Iterable[str], site: str | None, node: str = "") -> Transfer | None:
        """What one node of a site would fetch, beyond what `node` has or is fetching.

        None if one of them is bound to other sites, or lives only in their folders.
        """
        transfer = self._transfer(tuple(names), site, node)
        return None if transfer is _OUT_OF_REACH else transfer

    def _transfer(self, names: tuple[str, ...], site: str | None, node: str = "") -> Transfer:
        ordered: tuple[str, ...] = ()
        if node in self._index.by_node:
            has, ready, fetching = self.has, CopyStage.READY, CopyStage.FETCHING
            ordered = tuple(n for n in names if has(node, n, ready) or has(node, n, fetching))
        if (key := (names, ordered, site)) not in self._transfers:
            if len(self._transfers) > MAX_REMEMBERED:
                self._transfers.clear()
            self._transfers[key] = self._add_up(*key)
        return self._transfers[key]

    def _add_up(self, names: Iterable[str], ordered: Iterable[str], site: str | None) -> Transfer:
        parts = [Transfer()]
        for dataset in map(self.datasets.get, names):
            if not dataset or not (dataset.usable_sites is None or site in dataset.usable_sites):
                return _OUT_OF_REACH
            if not (dataset.name in ordered or dataset.folder_at(site)):
                sources = dataset.by_key.values()
                parts.append(min(transfer_from(each, dataset.size, site) for each in sources))
        return Transfer(*map(sum, zip(*parts, strict=True)))

    def _index_dataset(self, before: Declaration | None, after: Declaration | None) -> None:
        record = after or before
        if not (record and isinstance(spec := record.spec, DatasetSpec)):
            return
        for key in self.datasets.pop(spec.name).by_key if before else ():
            self.failures.forget(key)
        if after:
            self.datasets[spec.name] = spec
        self._transfers.clear()
        for copy in self.of_dataset(spec.name):
            self._index_copy(copy, copy)

    def _index_copy(self, before: Copy | None, after: Copy | None) -> None:
        self.changes += 1
        if before:
            self._index.remove(before)
            if not (after and after.stage is CopyStage.FETCHING):
                self.done_mib.pop(before.id, None)
        if after:
            self._index.add(after, self.is_current(after))
