"""Sharing a node with other GPU pods, on a real kubelet with four stand-in device nodes.

Nothing there reads NVIDIA_VISIBLE_DEVICES, so a pod has only what the kubelet gives it.
"""

import json

import pytest

from harness.installation import Installation, path_of, pod, seat_of
from harness.kubernetes import BUSYBOX, REAL_NODE, Kubernetes
from harness.live import Live, until
from tidelane.host.listening import free_port

SHOW = "echo $(ls /dev | grep nvidia) end"
SHOW_AND_WAIT = f"{SHOW}; trap exit TERM; sleep 600 & wait"
ALL = {f"nvidia{minor}" for minor in range(4)}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Kubernetes(thrifty=True) as kubernetes, Live(tmp_path_factory.mktemp("single")) as live:
        kubernetes.start_controllers()
        live.start("server", "server", f"--port={free_port()}")
        values = {"gpuDelivery": "kubelet"}
        with Installation(kubernetes, live, "shared", values=values) as installation:
            installation.add_real_node(gpus=4)
            yield installation


@pytest.fixture(autouse=True)
def _empty_afterwards(site):
    yield
    path = f"/apis/apps/v1/namespaces/{site.team}/deployments"
    site.kubernetes.request("DELETE", path, {"propagationPolicy": "Background"})
    site.kubernetes.request("DELETE", f"/api/v1/namespaces/{site.team}/pods")
    until(lambda: not (site.kubernetes.pods(site.team) or site.live.client.workloads()), 60)


def devices_in(site, name, container="main"):
    path = f"{path_of(site.running(name))}/log?container={container}"
    until(lambda: "end" in site.kubernetes.request("GET", path), 60)
    return set(site.kubernetes.request("GET", path).split()) - {"end"}


def kubectl(site, *arguments):
    return site.kubernetes.run("kubectl", "-n", site.team, *arguments)


def deployment(name, replicas):
    template = pod("", run=SHOW_AND_WAIT, spec={"restartPolicy": "Always"})
    template["metadata"] = {"labels": {"app": name}}
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
    head = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}}
    return json.dumps({**head, "spec": spec})


def test_a_pod_without_gpus_holds_none(site):
    site.create("cpu-only", gpus=0, run=SHOW_AND_WAIT)

    assert devices_in(site, "cpu-only") == set()
    assert not site.holders()


def test_each_pod_has_exactly_its_own_devices_beside_a_foreign_gpu_pod(site):
    site.create("foreign", queue=None, run=SHOW_AND_WAIT)
    (foreign,) = devices_in(site, "foreign")
    site.create("whole", run=SHOW_AND_WAIT)
    for name in ("half-a", "half-b"):
        site.create(name, gpus=0, run=SHOW_AND_WAIT, gpu="0.5")

    seen = {name: devices_in(site, name) for name in ("whole", "half-a", "half-b")}

    assert seen == {name: {seat_of(site.pod(name))[1]} for name in seen}
    assert seen["half-a"] == seen["half-b"]
    (left,) = ALL - {foreign} - seen["whole"] - seen["half-a"]
    gpus = site.live.client.nodes()[0].gpus
    assert gpus[int(foreign[-1])].withheld == f"given to the pod {site.team}/foreign"
    until(lambda: len(site.holders()) == 2, 60)
    site.create("later", queue=None, run=SHOW_AND_WAIT)
    assert devices_in(site, "later") == {left}


def test_containers_split_the_pods_gpus_and_an_init_container_has_them_all(site):
    def container(name, gpus, run=SHOW_AND_WAIT):
        return {**pod("", gpus, run)["spec"]["containers"][0], "name": name}

    containers = [container("one", 1), container("none", 0), container("two", 2)]
    spec = {"containers": containers, "initContainers": [container("first", 3, SHOW)]}
    site.create("split", spec=spec)

    one, none, two, first = (devices_in(site, "split", c) for c in ("one", "none", "two", "first"))

    assert (len(one), len(two), none) == (1, 2, set())
    assert one | two == first == set(seat_of(site.pod("split"))[1].split(","))


def test_idle_gpus_go_at_once_to_a_pod_that_waits_and_work_takes_them_back(site):
    site.create("before", gpus=4, run="true")
    until(lambda: site.pod("before")["status"]["phase"] == "Succeeded", 60)
    assert len(site.holders()) == 4

    site.create("foreign", gpus=4, queue=None, run=SHOW_AND_WAIT)

    assert devices_in(site, "foreign") == ALL
    site.create("after", gpus=2, run=SHOW_AND_WAIT)
    until(lambda: site.events("after"), 60)
    site.kubernetes.request("DELETE", path_of(site.pod("foreign")))
    assert len(devices_in(site, "after")) == 2


def test_a_running_deployment_is_labelled_and_rolls_over_on_its_node(site):
    site.kubernetes.apply(deployment("prod", replicas=3), "-n", site.team)
    kubectl(site, "rollout", "status", "deployment/prod", "--timeout=100s")

    kubectl(site, "label", "deployment/prod", "tidelane.dev/queue=default")

    kubectl(site, "rollout", "status", "deployment/prod", "--timeout=100s")
    names = [p["metadata"]["name"] for p in site.kubernetes.pods(site.team, "tidelane.dev/queue")]
    assert len(set.union(*(devices_in(site, name) for name in names))) == len(names) == 3


def test_a_pod_that_tidelane_did_not_place_gets_no_gpu_from_its_plugin(site):
    site.create("tenant", run=SHOW_AND_WAIT)
    (held,) = devices_in(site, "tenant")
    stray = pod("stray", queue=None, devices=held)
    stray["spec"]["containers"][0]["resources"] = {"limits": {"tidelane.dev/gpu": "1"}}

    path = path_of(site.kubernetes.request("POST", "/api/v1/namespaces/default/pods", stray))

    message = until(lambda: site.kubernetes.request("GET", path)["status"].get("message"), 60)
    assert "Tidelane did not place this pod" in message


def test_work_outlasts_a_restart_of_the_platforms_plugin_and_a_deleted_holder(site):
    site.create("steady", gpus=4, run=SHOW_AND_WAIT)
    before = site.running("steady")["status"]["containerStatuses"]

    site.kubernetes.kill("gpu-plugin")
    until(lambda: "device plug-in" in site.live.client.nodes()[0].reason, 60)
    site.kubernetes.start("gpu-plugin")
    until(lambda: site.live.client.nodes()[0].state == "ready", 60)
    site.remove(deleted := site.holders()[0])

    until(lambda: [h["status"]["phase"] for h in site.holders()] == ["Running"] * 4, 60)
    assert deleted not in site.holders()
    assert site.pod("steady")["status"]["containerStatuses"] == before


@pytest.mark.parametrize("evicted", ["", "tidelane.dev/holder"], ids=["drain", "driver upgrade"])
def test_maintenance_empties_the_node_without_force_and_work_comes_back(site, evicted):
    """The GPU Operator cordons the node, and evicts only the pods that ask for nvidia.com/gpu."""
    job = site.live.client.submit({"image": BUSYBOX, "run": SHOW_AND_WAIT, "gpu": 1, "name": "j"})
    site.live.reaches(job.id, "running", 60)

    kubectl(site, "drain", REAL_NODE, f"--pod-selector={evicted}", "--timeout=60s")

    until(lambda: not site.made(), 60)
    kubectl(site, "uncordon", REAL_NODE)
    site.live.reaches(job.id, "running", 60)
    site.live.client.cancel(job.id)


def test_the_doctor_starts_a_pod_and_finds_that_it_has_only_its_own_gpu(site):
    done = site.live.cli("doctor", "--only=pod")

    assert f"A pod on {REAL_NODE} in the pool shared sees no GPU but its own" in done.stdout
