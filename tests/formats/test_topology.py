from itertools import combinations

import pytest

from tidelane.formats.spec_files import read_specs
from tidelane.formats.topology import parse_topology, read_topology
from tidelane.model.errors import Refused
from tidelane.model.hardware import DeviceLink

THREE = """\
$ nvidia-smi topo -m
\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\x1b[0m
GPU0\t X \tNV4\tSYS\tPIX\t0-15

GPU1\tNV4\t X \tPHB\tSYS\t0-15
GPU2\tSYS\tPHB\t X \tSYS\t16-31
NIC0\tPIX\tSYS\tSYS\t X

Legend:
  X    = Self
"""


def test_links_are_read_past_prompts_colours_and_network_cards():
    assert parse_topology(THREE, "t").links == (
        (0, DeviceLink.NVLINK + 3, DeviceLink.SYSTEM),
        (DeviceLink.NVLINK + 3, 0, DeviceLink.HOST_BRIDGE),
        (DeviceLink.SYSTEM, DeviceLink.HOST_BRIDGE, 0),
    )


def test_eight_gpus_behind_a_switch_are_all_linked():
    rows = [[f"GPU{a}", *("X" if a == b else "NV18" for b in range(8))] for a in range(8)]
    text = "\n".join("  ".join(row) for row in [[row[0] for row in rows], *rows])

    links = parse_topology(text, "t").links

    assert sum(links[a][b] >= DeviceLink.NVLINK for a, b in combinations(range(8), 2)) == 28


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("GPU1\tNV4", "GPU1\tNV2", "t:5: it links GPU1 to GPU0 by NV2, but"),
        ("GPU1\tNV4\t", "GPU1\t", "t:5: X belongs under GPU1"),
        ("\t X \tPHB", "\t X \tPHD", 't:5: "PHD" is not a link'),
        ("GPU2\tSYS\tPHB\t X \tSYS\t16-31\n", "", "t:5: the row of GPU2 is missing"),
        ("GPU2\tSYS\tPHB\t X \tSYS\t16-31", "GPU2\tSYS", "t:6: it has 1 links"),
        ("GPU1\tNV4", "GPU2\tNV4", "t:5: expected GPU1"),
        ("GPU0\tGPU1\tGPU2", "", "t:3: there is no header"),
    ],
)
def test_damage_is_named_with_its_line(old, new, message):
    with pytest.raises(Refused, match=message):
        parse_topology(THREE.replace(old, new), "t")


def test_a_node_spec_reads_its_matrix_from_beside_itself(tmp_path):
    (tmp_path / "box.txt").write_text(THREE, encoding="utf-16")
    (tmp_path / "box.yaml").write_text("type: node\nname: box\ngpu: L4:3\ntopology: box.txt\n")

    assert read_specs([tmp_path / "box.yaml"])[0].spec.links == parse_topology(THREE, "t").links


@pytest.mark.parametrize(
    ("name", "gpus", "nvlinked"),
    [
        ("a100x8_nv12", 8, 28),
        ("dgx1_v100_mlx_indented", 8, 16),
        ("dgx1_v100_mlx_tabs", 8, 16),
        ("h100_single_mig_ansi", 1, 0),
        ("h100x8_nv18", 8, 28),
        ("nvlink_pair_nv2", 2, 1),
        ("pcie4_dual_socket_nic", 4, 0),
        ("pcie6_soc_legacy", 6, 0),
        ("v100x8_mesh_blank_lines", 8, 16),
    ],
)
def test_published_matrices(reference, name, gpus, nvlinked):
    links = read_topology(reference / "inputs" / "topo" / f"{name}.txt").links

    assert len(links) == gpus
    assert (
        sum(links[a][b] >= DeviceLink.NVLINK for a, b in combinations(range(gpus), 2)) == nvlinked
    )
