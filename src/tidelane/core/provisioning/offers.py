"""What the nodes of a pool will be like, before they have joined."""

from collections.abc import Iterator

from msgspec.structs import replace

from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_specs import described, overlay
from tidelane.core.state.pools import Pool
from tidelane.model.errors import Refused
from tidelane.model.fleet import Offer
from tidelane.model.hardware import Hardware
from tidelane.model.specs.node import NodeSpec
from tidelane.model.specs.pool import PoolSpec

UNLIMITED = 10**9


def with_pool_defaults(hardware: Hardware, spec: PoolSpec) -> Hardware:
    """Fills in what is not known of a node from its pool's spec."""
    facts = NodeSpec.model_construct(
        gpu=spec.gpu,
        gpu_memory=None if hardware.devices else spec.gpu_memory,
        cpu=hardware.cpu_milli or spec.cpu,
        memory=hardware.memory_mib or spec.memory,
        labels=spec.labels,
    )
    return overlay(hardware, facts)


def expected(state: ClusterState, pool: Pool, offer: Offer, node: str = "") -> Hardware:
    """What a node of this offer will probably be when it joins."""
    hardware = offer.hardware
    if found := pool.found.get(offer.name):
        devices = tuple(replace(device, withheld="") for device in found.devices)
        hardware = replace(found, devices=devices, labels=hardware.labels)
    try:
        hardware = described(state, node, with_pool_defaults(hardware, pool.spec))
    except Refused:  # A model whose memory is not known is taken for no GPU.
        return hardware
    return replace(
        hardware,
        cpu_milli=hardware.cpu_milli or UNLIMITED,
        memory_mib=hardware.memory_mib or UNLIMITED,
        cache_mib=hardware.cache_mib or (0 if found else UNLIMITED),
    )


def kinds_on_offer(state: ClusterState) -> Iterator[Hardware | None]:
    """Each kind of node that a pool could provide, and None for a pool that cannot say yet."""
    for spec in state.declared(PoolSpec):
        pool = state.pools.by_name.get(spec.name)
        if not spec.elastic:
            continue
        if pool and pool.spec == spec and pool.offers:
            for offer in pool.offers:
                hardware = expected(state, pool, offer, offer.nodes[0] if offer.nodes else "")
                yield hardware if hardware.devices or hardware.cpu_milli < UNLIMITED else None
        else:
            hardware = expected(state, Pool(spec), Offer(""))
            yield hardware if hardware.devices else None
