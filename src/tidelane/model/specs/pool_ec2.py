"""The fields of an `ec2` pool."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from tidelane.model.specs.fields import Mebibytes, Section, Text, Texts

Price = Annotated[float, Field(ge=0, le=10**6, allow_inf_nan=False)]
_MARKETS = {"true": True, "yes": True, "false": False, "no": False, "prefer": "prefer"}


class Ec2Fields(Section):
    region: Text | None = None
    """ec2: the default is that of the server's AWS configuration."""
    instance_type: Texts = ()
    """ec2: one type, or several to fall back on."""
    image: Text | None = None
    """ec2: the AMI. It needs cloud-init, the GPU driver, and Tidelane or a `setup` line."""
    spot: bool | Literal["prefer"] = False
    """ec2: true for spot only; `prefer` falls back to on-demand."""
    spot_price: Price | None = None
    """ec2: what to count for a spot GPU-hour. The default is `price`."""
    zones: Texts = ()
    """ec2: availability zones to try in order, where no subnets are given."""
    subnets: Texts = ()
    """ec2: subnets to try in order."""
    security_groups: Texts = ()
    instance_profile: Text | None = None
    """ec2: the name of the IAM instance profile."""
    key_name: Text | None = None
    """ec2: an SSH key pair."""
    disk: Mebibytes | None = None
    """ec2: the size of the root volume."""
    disk_type: Text | None = None
    """ec2: its type, such as `gp3`. The default is that of the image."""
    disk_throughput: Annotated[int, Field(gt=0)] | None = None
    """ec2: its throughput in MiB/s, for `gp3`."""
    disk_iops: Annotated[int, Field(gt=0)] | None = None
    """ec2: its I/O operations per second."""
    tags: dict[Text, Text] = Field(default_factory=dict)
    """ec2: more tags for instances and their volumes."""
    profile: Text | None = None
    """ec2: a profile of the server's AWS configuration."""
    setup: Text | None = None
    """ec2: shell lines that run as root before the agent starts."""

    @field_validator("spot", mode="before")
    @classmethod
    def _is_a_market(cls, value: object) -> object:
        word = str(value).strip().lower()
        if word not in _MARKETS:
            raise ValueError(f"{value!r:.80} is not a choice. Write true, false or prefer.")
        return _MARKETS[word]
