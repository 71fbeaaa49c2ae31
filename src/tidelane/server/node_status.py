"""A node's state in one word, as the API and the metrics give it."""

from typing import NamedTuple

from tidelane.model.records import Node


class NodeCondition(NamedTuple):
    state: str
    reason: str


def node_status(node: Node) -> NodeCondition:
    if node.silent:
        return NodeCondition("silent", "its agent is not responding")
    state = "draining" if node.draining else "closed" if node.closed else "ready"
    return NodeCondition(state, node.closed)
