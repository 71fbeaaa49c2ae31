"""Virtual machines on Microsoft Azure."""

from tidelane.model.specs.pool_azure import AzurePoolSpec
from tidelane.pools.azure.client import AzureClient
from tidelane.pools.cloud.provider import CloudProvider
from tidelane.pools.provider import ProviderContext


def open_pool(spec: AzurePoolSpec, context: ProviderContext) -> CloudProvider:
    return CloudProvider(AzureClient, spec, context)
