"""The fields by which a job names its nodes, or takes them whole."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import BeforeValidator, Field

from tidelane.model.specs.fields import Name, Section, as_list

MAX_NAMED_NODES = 4096
IN, NOT_IN = "node in", "node not in"
SITE_IN = "site in"
"""Keys of a shape's selector whose value is a list of names, with a comma around each."""
GPUS_LABEL, CPU_LABEL = "tidelane/gpus", "tidelane/cpu"
"""Labels that every node has. They keep an exclusive job on nodes of the size that it books."""
CHECKPOINTS_LABEL = "tidelane/checkpoints"
"""Nodes have it if their agent can carry a job's checkpoints from and to a bucket."""

NodeNames = Annotated[tuple[Name, ...], BeforeValidator(as_list), Field(max_length=MAX_NAMED_NODES)]


class NodeChoiceFields(Section):
    node_list: NodeNames = ()
    """The only nodes that it may run on."""
    exclude_nodes: NodeNames = ()
    """Nodes that it must not run on."""
    exclusive: bool = False
    """Book every GPU and core of its nodes. It gets the smallest kind of node that will do."""

    def node_terms(self) -> dict[str, str]:
        lists = {IN: self.node_list, NOT_IN: self.exclude_nodes}
        return {key: f",{','.join(sorted(set(names)))}," for key, names in lists.items() if names}


def satisfies(labels: Mapping[str, str], key: str, value: str) -> bool:
    """Whether a node with these labels meets one term of a selector."""
    if key in (IN, NOT_IN):
        return (f",{labels.get('node')}," in value) == (key == IN)
    if key == SITE_IN:
        return "site" in labels and f",{labels['site']}," in value
    return labels.get(key) == value


def describe_term(key: str, value: str) -> str:
    if key in (IN, NOT_IN):
        return f"a name {'among' if key == IN else 'other than'} {value.strip(',')[:200]}"
    if key == SITE_IN:
        return f"a site at which its data may be used ({value.strip(',')[:200] or 'there is none'})"
    if key == CHECKPOINTS_LABEL:
        return "an agent that can carry its checkpoints (one of this release that runs no pods)"
    return f"{key}={value}"
