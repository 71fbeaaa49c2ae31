"""The core beside providers that do as they are told, when the test says so."""

from msgspec.structs import replace

from harness.core import Cluster, node
from tidelane.core.explain.pools import pool_views
from tidelane.model.events import NodeSilent
from tidelane.model.fleet import (
    Instance,
    InstanceState,
    Inventory,
    InventoryListed,
    Machine,
    Offer,
    Requested,
)
from tidelane.model.reports import Contact
from tidelane.model.units import MINUTE, NEVER


def pool(name, provider="ec2", gpu="H100:8", nodes="0..4", **fields):
    return {"type": "pool", "name": name, "provider": provider, "gpu": gpu, "nodes": nodes} | fields


class Cloud(Cluster):
    def __init__(self, *nodes):
        self.offers, self.instances = {}, {}
        super().__init__(*nodes)

    def add(self, spec, *offers):
        self.offers[spec["name"]] = offers or (Offer("plain"),)
        self.instances.setdefault(spec["name"], {})
        self.submit(spec)
        self.list_instances()

    def machines(self, *stages):
        found = self.state.table(Machine).values()
        return sorted((m for m in found if not stages or m.stage in stages), key=lambda m: m.id)

    def list_instances(self):
        self.send(
            *(
                InventoryListed(
                    name, Inventory(offers, tuple(self.instances[name].values())), self.now
                )
                for name, offers in self.offers.items()
            )
        )

    def grant(self):
        """Carry out every request. Nothing boots yet."""
        for machine in self.machines("requested"):
            self.instances[machine.pool][machine.id] = Instance(machine.id, InstanceState.HELD)
            self.send(Requested(machine.pool, (machine.id,), MINUTE))
        self.list_instances()

    def boot(self, gpus=8, duration_ns=None):
        self.grant()
        expires_ns = self.now + duration_ns if duration_ns else NEVER
        for m in self.machines("starting"):
            self.send(
                replace(node(m.id, gpus), pool=m.pool, contact=Contact(m.id), expires_ns=expires_ns)
            )

    def take_back(self):
        for machine in self.machines("returning"):
            self.vanish(machine)

    def vanish(self, machine):
        self.instances[machine.pool].pop(machine.id, None)
        self.send(NodeSilent(machine.id))
        self.list_instances()

    def view(self, name):
        return next(view for view in pool_views(self.state) if view.name == name)
