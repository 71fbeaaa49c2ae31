"""Instances on Amazon EC2."""

from tidelane.model.specs.pool_ec2 import Ec2PoolSpec
from tidelane.pools.cloud.provider import CloudProvider
from tidelane.pools.ec2.client import Ec2Client
from tidelane.pools.provider import ProviderContext


def open_pool(spec: Ec2PoolSpec, context: ProviderContext) -> CloudProvider:
    return CloudProvider(Ec2Client, spec, context)
