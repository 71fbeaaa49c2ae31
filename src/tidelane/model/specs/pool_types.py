"""The providers that a pool can name."""

from tidelane.model.specs.pool import PoolSpec
from tidelane.model.specs.pool_azure import AzurePoolSpec
from tidelane.model.specs.pool_ec2 import Ec2PoolSpec
from tidelane.model.specs.pool_gce import GcePoolSpec
from tidelane.model.specs.pool_hosts import HostsPoolSpec
from tidelane.model.specs.pool_kubernetes import KubernetesPoolSpec
from tidelane.model.specs.pool_mesos import MesosPoolSpec
from tidelane.model.specs.pool_slurm import SlurmPoolSpec

POOL_TYPES: dict[str, type[PoolSpec]] = {
    "hosts": HostsPoolSpec,
    "kubernetes": KubernetesPoolSpec,
    "slurm": SlurmPoolSpec,
    "mesos": MesosPoolSpec,
    "ec2": Ec2PoolSpec,
    "gce": GcePoolSpec,
    "azure": AzurePoolSpec,
}
