"""The data sets, which nodes hold them, and what it takes to bring them to a site."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.store import StateStore
from tidelane.model.data import Copy, CopyStage
from tidelane.model.hardware import Pairs
from tidelane.model.records import Declaration, Workload
from tidelane.model.specs.dataset import SITE_LABEL, DatasetSpec, Source
from tidelane.model.specs.node_choice import SITE_IN
from tidelane.model.units import GIB, HOUR, MINUTE, NEVER, SECOND

NEARBY_MIB_PER_S = 1000
"""The speed that is expected of a source at the node's own site."""
FIRST_RETRY_NS, LAST_RETRY_NS = 5 * SECOND, 5 * MINUTE
STRIKES = 3
"""After so many failures other nodes are tried first, and no node is rented at that site."""
DISTRUST_NS = HOUR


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


class Failure(NamedTuple):
    """Of one source at one site, since it last worked there."""

    times: int
    retry_ns: int
    reason: str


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
        self.copies = store.table(Copy)
        self._by_node: dict[str, dict[str, Copy]] = {}
        self._by_dataset: dict[str, dict[str, Copy]] = {}
        self.done_mib: dict[str, int] = {}
        """How far each fetch has come. It is reported, and not journaled."""
        self.unsettled: dict[str, Copy] = {}
        """The copies that are not ready, or are of an earlier version."""
        self.wanted_ahead: set[str] = set()
        """The data sets of running jobs that are about to move."""
        self.changes = 0
        self._failures: dict[str, dict[str | None, Failure]] = {}
        """By key and site. After a restart every source is tried at once."""
        self._assumed: tuple[str, Callable[[NodeInfo], bool]] | None = None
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

    def admits(self, workload: Workload, info: NodeInfo) -> bool:
        if self._assumed and self._assumed[0] == workload.id:
            return self._assumed[1](info)
        return not self.lacking(workload.spec.data, info)

    @contextmanager
    def assuming(self, workload: Workload, has_it: Callable[[NodeInfo], bool]) -> Iterator[None]:
        """For dry runs: these nodes, and no others, count as having the workload's data."""
        outer, self._assumed = self._assumed, (workload.id, has_it)
        try:
            yield
        finally:
            self._assumed = outer

    def is_assumed(self, workload: Workload) -> bool:
        return self._assumed is not None and self._assumed[0] == workload.id

    def fetching(self, workload: Workload) -> list[Copy]:
        copies = (copy for copy in self.unsettled.values() if copy.stage is CopyStage.FETCHING)
        return [c for c in copies if c.dataset in workload.spec.data and self.is_current(c)]

    def fetching_nodes(self, workload: Workload) -> set[str]:
        return {copy.node for copy in self.fetching(workload)}

    def is_moving(self, copy: Copy) -> bool:
        """After a failure, a fetch is trusted only once it has got somewhere."""
        return not self._failures.get(copy.key) or bool(self.done_mib.get(copy.id))

    def cached_mib(self, names: Iterable[str], info: NodeInfo) -> int:
        """The room that these take in a node's cache."""
        site, named = info.labels.get(SITE_LABEL), filter(None, map(self.datasets.get, names))
        return sum(dataset.size for dataset in named if not dataset.folder_at(site))

    def fits_in_cache(self, names: Iterable[str], info: NodeInfo) -> bool:
        return self.cached_mib(names, info) <= info.node.hardware.cache_mib

    def distance(self, workload: Workload, info: NodeInfo) -> Distance:
        names, node = workload.spec.data, info.node.id
        transfer = self.transfer(names, info.labels.get(SITE_LABEL), node) or _OUT_OF_REACH
        copies = self.on_node(node) if self.unsettled and transfer.mib else ()
        failed = (c for c in copies if c.stage is CopyStage.FAILED and c.dataset in names)
        strikes = sum(copy.attempt + 1 for copy in failed)
        return Distance(strikes // STRIKES, transfer, not strikes)

    def failed(self, copy: Copy, site: str | None, now_ns: int) -> int:
        """Returns when its source may be tried again at that site."""
        self.done_mib.pop(copy.id, None)
        by_site = self._failures.setdefault(copy.key, {})
        times, retry_ns, _ = by_site.get(site, (0, 0, ""))
        if now_ns >= retry_ns:  # Nodes that fail together count once.
            times, retry_ns = times + 1, now_ns + min(FIRST_RETRY_NS << times, LAST_RETRY_NS)
        reason = f"{copy.dataset} cannot be fetched to {copy.node}: {copy.fault}"
        by_site[site] = Failure(times, retry_ns, reason)
        return retry_ns

    def worked(self, copy: Copy, site: str | None) -> None:
        self._failures.get(copy.key, {}).pop(site, None)

    def retry_ns(self, key: str, site: str | None) -> int:
        failure = self._failures.get(key, {}).get(site)
        return failure.retry_ns if failure else 0

    def failure_of(self, names: Iterable[str]) -> str:
        """The latest among the sources of these, in words."""
        keys = (key for it in filter(None, map(self.datasets.get, names)) for key in it.by_key)
        failures = [each for key in keys for each in self._failures.get(key, {}).values()]
        return max(failures, key=lambda each: each.retry_ns).reason if failures else ""

    def is_worth_a_node(self, workload: Workload, now_ns: int, info: NodeInfo) -> bool:
        """Whether its data fits the node's cache, and has not kept failing to reach that site."""

        def keeps_failing(key: str) -> bool:
            times, at_ns, _ = self._failures.get(key, {}).get(
                info.labels.get(SITE_LABEL), (0, 0, "")
            )
            return times >= STRIKES and now_ns < at_ns + DISTRUST_NS

        lacking = (self.datasets[name] for name in self.lacking(workload.spec.data, info))
        is_cut_off = any(all(map(keeps_failing, dataset.by_key)) for dataset in lacking)
        return not is_cut_off and self.fits_in_cache(workload.spec.data, info)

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
        name = None
        if before and isinstance(before.spec, DatasetSpec):
            for key in self.datasets.pop(name := before.spec.name).by_key:
                self._failures.pop(key, None)
        if after and isinstance(after.spec, DatasetSpec):
            self.datasets[name := after.spec.name] = after.spec
        for copy in self.of_dataset(name) if name else ():
            self._index_copy(copy, copy)

    def _index_copy(self, before: Copy | None, after: Copy | None) -> None:
        self.changes += 1
        if before:
            self.unsettled.pop(before.id, None)
        if after:
            if after.stage is not CopyStage.READY or not self.is_current(after):
                self.unsettled[after.id] = after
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
