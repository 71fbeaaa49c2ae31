"""A node's state in one word, as the API and the metrics give it."""

from typing import NamedTuple

from tidelane.model.records import Node


class NodeStatus(NamedTuple):
    state: str
    reason: str


def node_status(node: Node) -> NodeStatus:
    if node.silent:
        return NodeStatus("silent", "its agent is not responding")
    state = "draining" if node.draining else "closed" if node.closed else "ready"
    return NodeStatus(state, node.closed)
