"""A node's state in one word, as the API and the metrics give it."""

from typing import NamedTuple

from tidelane.model.records import Node
from tidelane.model.states import ClosedBy


class NodeCondition(NamedTuple):
    state: str
    reason: str


def node_status(node: Node) -> NodeCondition:
    if node.silent:
        drained = (
            f"; {node.closed}" if node.closed_by in (ClosedBy.DRAIN, ClosedBy.MAINTENANCE) else ""
        )
        return NodeCondition("silent", f"its agent is not responding{drained}")
    state = "draining" if node.draining else "closed" if node.closed else "ready"
    also_fails = node.closed and node.failed_check not in ("", node.closed)
    failing = f"; it fails {node.failed_check}" if also_fails else ""
    return NodeCondition(state, node.closed + failing)
