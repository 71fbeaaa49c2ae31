"""Azure as its double."""

import base64

from harness.accounts import Account, Held
from harness.azure_double import REGION, SECRET, SUBNET, SUBSCRIPTION, Azure


class AzureAccount(Account, Azure):
    fields = {
        "provider": "azure",
        "subscription": SUBSCRIPTION,
        "resource_group": "gpus",
        "region": REGION,
        "subnet": SUBNET,
        "ssh_key": "ssh-ed25519 AAAA",
        "instance_type": "Standard_NC64as_T4_v3",
        "image": "microsoft-dsvm:ubuntu-hpc:2204:latest",
        "zones": ["1", "2"],
    }
    gpus, other_type, secret = ("T4", 4), "Standard_NC4as_T4_v3", SECRET
    credential_variables = ("AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET")
    sleepers = ("azure.core.pipeline.transport._base",)

    def __init__(self, folder):
        Account.__init__(self, folder)
        Azure.__init__(self, folder)
        self._evictions = {}
        """By machine: how often time will pass before it is gone."""

    def held(self, pool):
        with self.lock:
            found = [_held_of(self.bodies[name]) for name in self.vms if self._costs(name)]
        return [each for each in found if each.pool == pool]

    def take_away(self, node):
        self.remove(self.name_of(node))

    def give_notice(self, node):
        """The notice itself goes only to the machine. The server sees the deletion begin."""
        with self.lock:
            self.set_state(name := self.name_of(node), "Deleting", "ProvisioningState/deleting")
            self._evictions.setdefault(name, 3)

    def reserve(self, count, window=None):
        group = f"group-{len(self.reservations)}"
        shape = self.fields["instance_type"], self.fields["zones"][1]
        self.reservations[group, "held"] = *shape, count, window
        return f"{group}/held"

    def settle(self):
        self.finish()
        for name in self._evictions:
            self._evictions[name] -= 1
            if not self._evictions[name]:
                self.remove(name)

    def close(self):
        self.stop()

    def name_of(self, node):
        named = (name for name in self.vms if _held_of(self.bodies[name]).node == node)
        return next(filter(self._costs, named))

    def _costs(self, name):
        return self.is_allocated(name) or name in self._evictions


def _held_of(body):
    return Held(
        body["tags"]["tidelane:pool"],
        body["tags"]["tidelane:node"],
        body.get("zones", [""])[0],
        body["properties"].get("priority") == "Spot",
        base64.b64decode(body["properties"]["osProfile"]["customData"]).decode(),
        body["tags"],
    )
