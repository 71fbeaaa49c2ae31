"""What a node is told about data: the copies that it is to hold, and where a launch finds them."""

from msgspec.structs import replace

from tidelane.core.queries import ClusterState
from tidelane.model.data import Copy
from tidelane.model.data_orders import CopyOrder, CopyStage, DataMount
from tidelane.model.errors import TidelaneError
from tidelane.model.protocol import Launch
from tidelane.model.records import Allocation
from tidelane.model.specs.dataset import SITE_LABEL, variable_of
from tidelane.store.secrets import Secrets


def with_data(state: ClusterState, allocation: Allocation, launch: Launch) -> Launch:
    names = state.workloads[allocation.workload].spec.data
    mounts = tuple(_mount(state, name, allocation.node) for name in names)
    folders = {variable_of(mount.dataset): mount.folder for mount in mounts if mount.folder}
    return replace(launch, data=mounts, env=launch.env | folders) if mounts else launch


def _mount(state: ClusterState, name: str, node: str) -> DataMount:
    site, dataset = state.node_infos[node].labels.get(SITE_LABEL), state.data.datasets.get(name)
    if dataset and (folder := dataset.folder_at(site)):
        return DataMount(name, folder)
    # A new version may have been applied since the allocation was made.
    copies = [copy for copy in state.data.on_node(node) if copy.dataset == name]
    copies.sort(key=lambda copy: (copy.stage is CopyStage.READY, state.data.is_current(copy)))
    return DataMount(name, key=copies[-1].key if copies else "")


class CopyOrders:
    """Secrets are read once for each attempt, so a mended one takes effect at the next."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._by_node: dict[str, dict[Copy, CopyOrder]] = {}

    def of_node(self, state: ClusterState, node: str) -> tuple[CopyOrder, ...]:
        known = self._by_node.pop(node, {})
        orders = {c: known.get(c) or self._order(state, c) for c in state.data.on_node(node)}
        if orders:
            self._by_node[node] = orders
        return tuple(orders.values())

    def forget(self, node: str) -> None:
        self._by_node.pop(node, None)

    def _order(self, state: ClusterState, copy: Copy) -> CopyOrder:
        order = CopyOrder(copy.key, copy.stage, copy.attempt, copy.size_mib)
        if not state.data.is_current(copy):
            return replace(order, fault="its version is out of date")
        source = state.data.datasets[copy.dataset].by_key[copy.key]
        owner = state.declarations[f"dataset/{copy.dataset}"].owner
        try:
            values = {v: self._secrets.reveal(owner, n).strip() for v, n in source.secrets.items()}
        except TidelaneError as error:
            return replace(order, fault=str(error).removesuffix("."))
        return replace(
            order,
            location=source.location,
            endpoint=source.endpoint,
            region=source.region,
            revision=source.revision,
            include=source.include,
            checksums=source.checksums,
            credentials=values,
        )
