"""A pool of instances on Amazon EC2."""

from typing import Annotated, Literal

from pydantic import Field

from tidelane.model.specs.fields import Text, Texts
from tidelane.model.specs.pool_cloud import CloudPoolSpec


class Ec2PoolSpec(CloudPoolSpec):
    ANCHORS = ("region", "profile")

    provider: Literal["ec2"]
    region: Text | None = None
    """The default is that of the server's AWS configuration."""
    image: Text | None = None
    """The AMI. It needs cloud-init, the GPU driver, and Tidelane or a `setup` line."""
    zones: Texts = ()
    """Availability zones to try in order, where no subnets are given."""
    subnets: Texts = ()
    """Subnets to try in order."""
    security_groups: Texts = ()
    instance_profile: Text | None = None
    """The name of the IAM instance profile."""
    key_name: Text | None = None
    """An SSH key pair."""
    launch_template: Text | None = None
    """The name or id of a launch template, with `:VERSION` if not its default version."""
    efa: bool = False
    """Give each instance all the Elastic Fabric Adapters that its type can have."""
    placement_group: Text | None = None
    """The name of a placement group. A cluster group lies in one zone."""
    reservations: Texts = ()
    """The ids of Capacity Reservations and Capacity Blocks. They are used first."""
    disk_type: Text | None = None
    """Its type, such as `gp3`. The default is that of the image."""
    disk_throughput: Annotated[int, Field(gt=0)] | None = None
    """The boot disk's throughput in MiB/s, for `gp3`."""
    disk_iops: Annotated[int, Field(gt=0)] | None = None
    """Its I/O operations per second."""
    profile: Text | None = None
    """A profile of the server's AWS configuration."""

    @property
    def required(self) -> tuple[str, ...]:
        needless = "image" if self.launch_template else ""
        subnets = ("subnets",) if self.efa else ()
        return (*(field for field in super().required if field != needless), *subnets)
