"""What Kubernetes writes: kubeconfigs, quantities, labels, logs and cgroups."""

import asyncio
import json

import msgspec
import pytest

from tidelane.model.errors import Refused, TidelaneError
from tidelane.model.specs.parsing import parse_spec
from tidelane.pools.kubernetes.client.kubeconfig import load_rest_config
from tidelane.pools.kubernetes.client.objects import Node, Pod, milli
from tidelane.pools.kubernetes.controller.node_capacity import devices_of
from tidelane.pools.kubernetes.node.logs import Tail
from tidelane.pools.kubernetes.node.processes import find_cgroup, pids_in


def kubeconfig(folder, user, context="lab"):
    config = {
        "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1/"}}],
        "users": [{"name": context, "user": user}],
        "contexts": [{"name": context, "context": {"cluster": "c", "user": context}}],
        "current-context": context,
    }
    (folder / context).write_text(json.dumps(config))
    return str(folder / context)


def plugin(folder, **status):
    """It works once, and gives the token "plugged"."""
    version = {"apiVersion": "client.authentication.k8s.io/v1"}
    answer = {**version, "kind": "ExecCredential", "status": {"token": "plugged", **status}}
    (folder / "login").write_text('#!/bin/sh\necho >> "$0.runs"; mkdir "$0.ran" && echo "$ANSWER"')
    (folder / "login").chmod(0o755)
    env = [{"name": "ANSWER", "value": json.dumps(answer)}]
    return {"exec": {**version, "command": "./login", "env": env}}


def login(config):
    return asyncio.run(config.endpoint()).headers["Authorization"]


def test_tokens_come_from_files_and_plugins(tmp_path):
    (tmp_path / "token").write_text("filed\n")

    for user, token in (({"tokenFile": "token"}, "filed"), (plugin(tmp_path), "plugged")):
        assert login(load_rest_config(kubeconfig(tmp_path, user))) == f"Bearer {token}"


@pytest.mark.parametrize(("expiry", "runs"), [("2100", 1), ("2000", 2)])
def test_a_plugins_token_serves_until_it_is_refused(tmp_path, monkeypatch, expiry, runs):
    monkeypatch.setattr("tidelane.pools.kubernetes.client.kubeconfig.REFRESH_S", 0)
    user = plugin(tmp_path, expirationTimestamp=f"{expiry}-01-01T00:00:00Z")
    config = load_rest_config(kubeconfig(tmp_path, user))

    assert login(config) == login(config) == "Bearer plugged"
    assert len((tmp_path / "login.runs").read_text()) == runs
    config.forget_token()
    with pytest.raises(OSError, match="gave no credential"):
        login(config)


def test_every_file_of_the_variable_is_read_and_the_first_sets_the_context(tmp_path, monkeypatch):
    files = [kubeconfig(tmp_path, {"token": name}, name) for name in ("first", "second")]
    monkeypatch.setenv("KUBECONFIG", ":".join(files))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)

    assert login(load_rest_config()) == "Bearer first"
    assert login(load_rest_config(context="second")) == "Bearer second"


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
