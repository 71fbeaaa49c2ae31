"""The faults of a seed: what is hit, when and for how long."""

import random
from enum import StrEnum
from typing import NamedTuple

NODES = ("leased", "owned")
SERVERS = {"sqlite": ("server1",), "postgresql": ("server1", "server2")}
LONG_SHARE = 0.015
"""Of the faults, those that outlast a lease and the time after which a node is not responding."""


class Kind(StrEnum):
    KILL = "kill"
    FREEZE = "freeze"
    KILL_SHIM = "kill a shim"
    FREEZE_SHIM = "freeze a shim"
    KILL_FORKER = "kill the shims' parent"
    FREEZE_FORKER = "freeze the shims' parent"
    FILL_BLOCKS = "fill the disk"
    FILL_INODES = "use up the inodes"
    DROP_PACKETS = "drop packets"
    CRASH_DATABASE = "crash the database"


class Fault(NamedTuple):
    kind: Kind
    host: str
    after_s: float
    """Since the fault before it began."""
    lasts_s: float
    pick: int
    """Chooses the shim, the peer that is cut off, or how much of the disk stays free."""

    @property
    def target(self):
        """Faults overlap unless they have the same target."""
        return self.host, _PARTS[self.kind]


_PARTS = {
    **dict.fromkeys((Kind.KILL, Kind.FREEZE, Kind.CRASH_DATABASE), "daemon"),
    **dict.fromkeys((Kind.KILL_SHIM, Kind.FREEZE_SHIM), "shim"),
    **dict.fromkeys((Kind.KILL_FORKER, Kind.FREEZE_FORKER), "forker"),
    **dict.fromkeys((Kind.FILL_BLOCKS, Kind.FILL_INODES), "disk"),
    Kind.DROP_PACKETS: "network",
}


def faults_of(seed, database, interval_s):
    """An endless sequence. Kills are the rarer faults, since each costs a start of Python."""
    draw = random.Random(f"{seed} {database}")
    hosts, disks = (*SERVERS[database], *NODES, "gateway"), ("server1", *NODES)
    weights = {
        Kind.KILL: (12, hosts),
        Kind.FREEZE: (20, hosts),
        Kind.KILL_SHIM: (14, NODES),
        Kind.FREEZE_SHIM: (10, NODES),
        Kind.KILL_FORKER: (2, NODES),
        Kind.FREEZE_FORKER: (3, NODES),
        Kind.FILL_BLOCKS: (12, disks),
        Kind.FILL_INODES: (7, disks),
        Kind.DROP_PACKETS: (19, hosts),
        Kind.CRASH_DATABASE: (database == "postgresql", ("database",)),
    }
    now_s, free_at_s = 0.0, {}
    while True:
        [kind] = draw.choices(list(weights), [weight for weight, _ in weights.values()])
        is_long = draw.random() < LONG_SHARE
        lasts_s = draw.uniform(12, 25) if is_long else draw.uniform(0.1, 2.5)
        host, after_s = draw.choice(weights[kind][1]), draw.expovariate(1 / interval_s)
        fault = Fault(kind, host, after_s, lasts_s, draw.randrange(1 << 16))
        if free_at_s.get(fault.target, 0) <= now_s + after_s:
            now_s += after_s
            free_at_s[fault.target] = now_s + lasts_s + (5 if kind is Kind.KILL else 0.5)
            yield fault
