"""Instances on Google Compute Engine."""

from tidelane.model.specs.pool_gce import GcePoolSpec
from tidelane.pools.cloud.provider import CloudProvider
from tidelane.pools.gce.client import GceClient
from tidelane.pools.provider import ProviderContext


def open_pool(spec: GcePoolSpec, context: ProviderContext) -> CloudProvider:
    return CloudProvider(GceClient, spec, context)
