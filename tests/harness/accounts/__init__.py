"""Each provider's service behind one interface, for the contract suite and the storms.

A provider joins both with a subclass of `Account` and a line in `ACCOUNTS`.
"""

import os
from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name
from typing import NamedTuple
from unittest.mock import patch

ACCOUNTS = {
    "ec2": "harness.accounts.ec2:Ec2Account",
    "gce": "harness.accounts.gce:GceAccount",
    "azure": "harness.accounts.azure:AzureAccount",
    "mesos": "harness.accounts.mesos:MesosAccount",
}
CLOUDS = [name for name in ACCOUNTS if name != "mesos"]
"""Those that have zones, markets and machine types."""


class Held(NamedTuple):
    """An instance that costs: it was made, and nobody has ordered its end."""

    pool: str
    node: str
    zone: str = ""
    spot: bool = False
    boot_script: str = ""
    tags: dict = {}


class Account:
    fields: dict
    """Those of a pool that works. A cloud's have two `zones` and one `instance_type`."""
    gpus: tuple[str, int]
    """The model and count that a node of that pool has."""
    other_type: str
    environment: dict
    """Credentials and endpoints. With them no SDK looks beyond loopback."""
    credential_variables: tuple[str, ...]
    """Those of `environment` without which the server has no credentials."""
    secret: str
    """A part of the credentials, which no message may show."""
    sleepers: tuple[str, ...] = ()
    """The modules whose `time` is replaced, so that their retries and polls take none."""

    def __init__(self, folder):
        self.fault = lambda step: None
        """Asked at "list", "create", "created" and "delete". At "created" the instance is there
        and the answer is not sent yet. It may return "throttled" or "error", and at "create" also
        "quota" or "shortage"."""
        self.full = set()
        """Pairs of machine type and zone that have no capacity."""
        self.page_size = None

    def held(self, pool) -> list[Held]:
        raise NotImplementedError

    def take_away(self, node):
        """The instance ends without warning."""
        raise NotImplementedError

    def give_notice(self, node):
        """The service begins to take a spot instance back."""
        raise NotImplementedError

    def reserve(self, count, window=None) -> str:
        """Makes a reservation in the second zone, and returns what a pool calls it.

        With a `window` of two datetimes it is a block."""
        raise NotImplementedError

    def settle(self):
        """Time passes, and long operations end."""

    def close(self):
        """Fails if the service saw a request, or gave a reply, that its schema forbids."""


@contextmanager
def open_account(name, folder):
    account = resolve_name(ACCOUNTS[name])(folder)
    theirs = ("AWS_", "GOOGLE_", "GCE_", "CLOUDSDK_", "AZURE_")
    kept = {key: value for key, value in os.environ.items() if not key.startswith(theirs)}
    try:
        with patch.dict(os.environ, kept | account.environment, clear=True):
            yield account
    finally:
        account.close()


@contextmanager
def in_process(account):
    """Providers call their SDKs in this process, and never sleep."""
    with ExitStack() as patches:
        patches.enter_context(patch("tidelane.pools.cloud.provider.SubprocessProxy", _Direct))
        for module in account.sleepers:
            patches.enter_context(patch(f"{module}.time", _Sleepless()))
        yield


class _Direct:
    def __init__(self, make):
        self._make, self._subject = make, None

    async def call(self, method, *arguments):
        self._subject = self._subject or self._make()
        return method(self._subject, *arguments)

    def close(self):
        pass


class _Sleepless:
    def __init__(self):
        self._now_s = 0

    def sleep(self, seconds):
        self._now_s += seconds

    def monotonic(self):
        return self._now_s

    time = monotonic
