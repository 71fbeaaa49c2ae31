"""A pool of machines that the site owns."""

from collections.abc import Set
from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from tidelane.model.errors import Problem, Refused
from tidelane.model.specs.fields import Name, Text
from tidelane.model.specs.pool import PoolSpec


class HostsPoolSpec(PoolSpec):
    provider: Literal["hosts"]
    bmc: dict[Name, Text] = Field(default_factory=dict)
    """For each node that may be powered off, `https://HOST` (Redfish) or `ipmi://HOST`."""
    bmc_user: Text = "admin"
    bmc_password_file: Text | None = None
    """A file on the server that holds the password."""
    bmc_ca_file: Text | None = None
    """A file on the server with the certificates that Redfish addresses are checked by."""
    bmc_check_hostname: bool = True
    """If false, a certificate that `bmc_ca_file` vouches for may be for any name."""

    @field_validator("bmc")
    @classmethod
    def _are_addresses(cls, bmc: dict[str, str]) -> dict[str, str]:
        for node, address in bmc.items():
            if "@" in address:
                raise ValueError(
                    f"the address of {node} holds a login. Use bmc_user and bmc_password_file."
                )
            if not _is_address(address):
                raise ValueError(
                    f"the address of {node} is not a BMC's. Write https://HOST or ipmi://HOST."
                )
        return bmc

    @property
    def borrows(self) -> bool:
        return False

    @property
    def switched(self) -> Set[str]:
        return self.bmc.keys()

    @property
    def required(self) -> tuple[str, ...]:
        return ("bmc_password_file",) if self.bmc else ()

    def check_runnable(self) -> None:
        super().check_runnable()
        first: dict[str, str] = {}
        for node, address in self.bmc.items():
            if (other := first.setdefault(address.rstrip("/"), node)) != node:
                message = (
                    f"it is also the address of {other}, so powering one off could end the "
                    "other's work. Give each its own."
                )
                raise Refused(Problem(message, f"bmc.{node}"))


def _is_address(address: str) -> bool:
    try:
        url = urlsplit(address)
        return url.scheme in ("https", "http", "ipmi") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
