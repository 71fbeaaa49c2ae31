"""Advance reservations and drains with a deadline as inputs of the random clusters."""

from contextlib import suppress

from tidelane.model.errors import NotFound, Refused
from tidelane.model.events import Drain, Undeclare
from tidelane.model.states import LEAVING
from tidelane.model.units import HOUR, MINUTE, NEVER

ALL_ENDED_AFTER = "4h"
SURELY_LENT_NS = HOUR + MINUTE
"""So long before a reservation, any job that can be preempted may use its nodes."""


def disturb(random, cluster, nodes, queues):
    """Two names, so that some of these are edits."""
    name, some_node = random.choice(["r0", "r1"]), random.choice(nodes).node
    kept = [{"node_list": some_node}, {"selector": {"rack": "r0"}}, {"gpu": 2}, {"gpu": "H100:6"}]
    spec = {
        "type": "reservation",
        "name": name,
        "from": random.choice(["0s", "2m", "10m", "40m", "2h"]),
        "lasts": random.choice(["5m", "1h"]),
        "queue": random.choice([None, random.choice(queues)]),
        **random.choice(kept),
    }
    with suppress(Refused, NotFound):
        match random.choice(["apply"] * 4 + ["delete", "drain"]):
            case "apply":
                cluster.submit(spec)
            case "delete":
                cluster.send(Undeclare("reservation", name))
            case "drain":
                cluster.send(Drain(some_node, within_ns=random.choice([2, 20]) * MINUTE))


def check_nodes_are_vacated(cluster):
    """Only a replica may stay, and only while a successor that had no notice may be starting."""
    state = cluster.state
    for allocation in state.allocations.values():
        workload, node = state.workloads[allocation.workload], state.nodes[allocation.node]
        deadlines = [(r.start_ns, r.applied_ns) for r in against(state, node.id, workload)]
        if node.drain_by_ns != NEVER and node.drain_by_ns > node.drained_ns:
            deadlines.append((node.drain_by_ns, node.drained_ns))
        for at_ns, told_ns in deadlines if allocation.stage not in LEAVING else ():
            if workload.is_service:
                at_ns = max(at_ns, told_ns + workload.service.start_timeout + MINUTE)
            assert state.now < at_ns, f"{workload.name} outstays its time on {node.id}"


def open_to(state, job, free):
    return {
        name: room
        for name, room in free.items()
        if all(state.now + SURELY_LENT_NS < each.start_ns for each in against(state, name, job))
    }


def against(state, node, workload):
    own = {queue.name for queue in state.queues[workload.spec.queue].path}
    found = state.advance_reservations.all.values()
    return [
        r for r in found if node in r.nodes and state.now < r.end_ns and r.spec.queue not in own
    ]
