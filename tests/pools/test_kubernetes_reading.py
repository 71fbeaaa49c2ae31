"""What Kubernetes writes: kubeconfigs, quantities, labels, logs and cgroups."""

import asyncio
import json
import sys

import msgspec
import pytest

from tidelane.model.errors import Refused, TidelaneError
from tidelane.model.specs.parsing import parse_spec
from tidelane.pools.kubernetes.client.kubeconfig import load_rest_config
from tidelane.pools.kubernetes.client.objects import Node, Pod, milli
from tidelane.pools.kubernetes.controller.node_capacity import devices_of
from tidelane.pools.kubernetes.node.logs import Tail
from tidelane.pools.kubernetes.node.processes import find_cgroup, pids_in


def kubeconfig(folder, user):
    config = {
        "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1/"}}],
        "users": [{"name": "u", "user": user}],
        "contexts": [{"name": "lab", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "lab",
    }
    (folder / "config").write_text(json.dumps(config))
    return str(folder / "config")


def test_tokens_come_from_files_and_plugins(tmp_path):
    (tmp_path / "token").write_text("filed\n")
    script = "import os; print(os.environ['ANSWER'])"
    answer = {"name": "ANSWER", "value": json.dumps({"status": {"token": "plugged"}})}
    plugin = {"command": sys.executable, "args": ["-c", script], "env": [answer]}

    for user, token in (({"tokenFile": "token"}, "filed"), ({"exec": plugin}, "plugged")):
        headers = asyncio.run(load_rest_config(kubeconfig(tmp_path, user)).headers())
        assert headers == {"Authorization": f"Bearer {token}"}


def test_a_bad_kubeconfig_is_named_with_the_way_out(tmp_path):
    with pytest.raises(TidelaneError, match='Did you mean "lab"'):
        load_rest_config(kubeconfig(tmp_path, {}), "lag")
    with pytest.raises(TidelaneError, match=r"cannot read .*absent"):
        load_rest_config(str(tmp_path / "absent"))
    (tmp_path / "config").write_text("- not: [a kubeconfig")
    with pytest.raises(TidelaneError, match="is not a kubeconfig"):
        load_rest_config(str(tmp_path / "config"))


@pytest.mark.parametrize(
    ("text", "thousandths"),
    [("250m", 250), ("1.5", 1500), ("2Ki", 2_048_000), ("1e3", 10**6), ("1E", 10**21), ("1n", 1)],
)
def test_quantities(text, thousandths):
    assert milli(text) == thousandths


@pytest.mark.parametrize(
    ("labels", "found"),
    [
        ({"nvidia.com/gpu.product": "Tesla-T4", "nvidia.com/gpu.memory": "15360"}, [15360] * 4),
        ({"cloud.google.com/gke-accelerator": "nvidia-l4"}, [24 * 1024] * 4),
        ({"nvidia.com/gpu.product": "L4-SHARED", "nvidia.com/gpu.count": "1"}, [24 * 1024]),
        ({}, []),
    ],
)
def test_gpus_by_the_usual_labels(labels, found):
    node = {"metadata": {"labels": labels}, "status": {"allocatable": {"nvidia.com/gpu": "4"}}}

    assert [device.memory_mib for device in devices_of(msgspec.convert(node, Node))] == found


def test_a_log_is_followed_through_split_lines_and_rotation(tmp_path):
    metadata = {"namespace": "ns", "name": "p", "uid": "u"}
    pod = msgspec.convert({"metadata": metadata, "spec": {"containers": [{"name": "c"}]}}, Pod)
    (path := tmp_path / "ns_p_u/c/0.log").parent.mkdir(parents=True)
    path.write_bytes(b"T stdout P one \nT stdout F line\nT stderr F \nT stdout F cut")
    tail = Tail(tmp_path, tmp_path / "log", {})
    tail.look_for(pod)
    tail.copy()

    with path.open("ab") as file:
        file.write(b" short\n")
    path.unlink()
    path.write_bytes(b"T stdout F after\n")
    tail.look_for(pod)
    while tail.copy():
        pass

    assert (tmp_path / "log").read_bytes() == b"one line\n\ncut short\nafter\n"
    tail.close()


def test_a_pods_processes_under_systemd_and_cgroup_2(tmp_path):
    pod = tmp_path / "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod12_ab.slice"
    (container := pod / "cri-containerd-1.scope").mkdir(parents=True)
    (container / "cgroup.procs").write_text("41\n0\n42\n")

    assert pids_in(find_cgroup(tmp_path, "12-ab")) == [41, 42]
    assert find_cgroup(tmp_path, "34-cd") is None


@pytest.mark.parametrize(
    "fields",
    [
        {"volumes": "/data"},
        {"volumes": "/a/../b:/c"},
        {"volumes": ["a:/c", "b:/c/"]},
        {"image": "-x"},
    ],
)
def test_a_bad_volume_or_image_is_refused(fields):
    with pytest.raises(Refused, match=next(iter(fields))):
        parse_spec({"type": "job", "name": "a", **fields})
