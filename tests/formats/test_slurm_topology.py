import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidelane.formats.hostlists import compress, expand
from tidelane.formats.slurm_topology import parse_topology
from tidelane.model.errors import Refused


def test_host_lists_keep_their_zeros():
    assert expand("r[1-2]n[09-10],login") == ["r1n09", "r1n10", "r2n09", "r2n10", "login"]


@given(st.lists(st.from_regex(r"[ab](-[0-9]{1,2})?", fullmatch=True), max_size=8))
def test_a_compressed_list_expands_to_itself(hosts):
    assert expand(compress(hosts)) == hosts


def test_a_tree_names_each_nodes_switches():
    text = "switchname=top Switches=s[0-1] # up\nSwitchName=s0 \\\n Nodes=n[1-2]\n"
    text += "SwitchName = s1 Nodes=n3"

    assert parse_topology(text, "conf") == {
        "n1": {"leaf": "s0", "spine": "top"},
        "n2": {"leaf": "s0", "spine": "top"},
        "n3": {"leaf": "s1", "spine": "top"},
    }


def test_blocks_are_also_grouped_into_the_larger_sizes():
    text = "".join(f"BlockName=b{i} Nodes=n{i}[0-1]\n" for i in range(3))

    labels = parse_topology(f"{text}BlockSizes=2,4", "conf")

    assert [labels[node] for node in ("n00", "n11", "n20")] == [
        {"block": "b0", "block-4": "0"},
        {"block": "b1", "block-4": "0"},
        {"block": "b2", "block-4": "1"},
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SwitchName=a Switches=b", "conf:1: there is no switch b"),
        ("SwitchName=a Switches=b\nSwitchName=b Switches=a", "form a loop"),
        ("SwitchName=a Nodes=x\nSwitchName=a Nodes=y", "conf:2: a is defined twice"),
        ("SwitchName=a Nodes=n[1-", "not a list of hosts"),
        ("BlockName=a Nodes=n[0-999]m[0-999]", "above the limit"),
        ("NodeName=a", "expected SwitchName="),
    ],
)
def test_a_broken_topology_is_refused(text, message):
    with pytest.raises(Refused, match=message):
        parse_topology(text, "conf")


def test_public_topologies(reference):
    tree, blocks = (
        parse_topology(
            (reference / f"inputs/slurm/topograph_{kind}.topology.conf").read_text(), kind
        )
        for kind in ("tree", "block")
    )

    assert len(tree) == len(blocks) == 96
    assert tree["srv2208"] == {"leaf": "switch.1.4", "spine": "switch.2.2", "core": "switch.3.1"}
    assert blocks["srv3101"] == {"block": "rack31", "block-16": "2", "block-32": "1"}
