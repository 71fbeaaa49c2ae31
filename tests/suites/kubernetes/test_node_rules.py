"""Kubernetes' own placement rules, on two API-only nodes of eight GPUs in two zones."""

import json
from collections import Counter

import pytest

from harness.installation import POOL_LABEL, Installation, pod
from harness.live import Live, until

ZONE, HOST = "topology.kubernetes.io/zone", "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
NODES = ("rules-a", "rules-b")


@pytest.fixture(scope="module")
def site(kubernetes, tmp_path_factory):
    with Live(tmp_path_factory.mktemp("rules")) as live:
        live.start("server", "server", "--port=0")
        with Installation(kubernetes, live, "rules") as installation:
            for node in NODES:
                installation.add_node(node, 8, {ZONE: node[-1]})
            yield installation


@pytest.fixture(autouse=True)
def _empty_afterwards(site):
    yield
    for each in site.kubernetes.pods(site.team):
        site.remove(each)
    for workload in site.live.client.workloads():
        site.live.client.cancel(workload.id)
    until(lambda: not site.live.client.workloads(), 60)


def create(site, name, app="", gpus=1, owner=None, queue="default", **spec):
    manifest = pod(name, gpus, queue=queue, spec=spec)
    manifest["metadata"]["labels"]["app"] = app or name
    manifest["metadata"]["ownerReferences"] = [owner] if owner else []
    site.kubernetes.request("POST", f"/api/v1/namespaces/{site.team}/pods", manifest)
    return name


def node_of(site, name):
    return site.running(name)["spec"]["nodeName"]


def about(app, key=HOST):
    return {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key}


def in_zone(zone, operator="In"):
    rule = {"key": ZONE, "operator": operator, "values": [zone]}
    return {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}


def test_replicas_that_repel_each_other_get_a_node_each_and_the_third_waits(site):
    apart = {"podAntiAffinity": {REQUIRED: [about("ha")]}}

    first, second = (create(site, f"ha-{n}", "ha", affinity=apart) for n in range(2))

    assert {node_of(site, first), freed := node_of(site, second)} == set(NODES)
    third = create(site, "ha-2", "ha", affinity=apart)
    until(lambda: "anti-affinity excludes 2 nodes" in site.events(third))
    site.remove(site.pod(second))
    assert node_of(site, third) == freed


def test_pods_that_run_as_services_keep_apart_too(site):
    site.live.client.apply([{"type": "grant", "name": "serving", "to": ["*"], "online": True}])
    spec = {
        "affinity": {"podAntiAffinity": {REQUIRED: [{"labelSelector": {}, "topologyKey": HOST}]}}
    }
    for name in ("chat-0", "chat-1", "chat-2"):
        site.create(name, spec=spec, port=8000, tier="online")
    nodes = {node_of(site, "chat-0"), freed := node_of(site, "chat-1")}

    site.remove(site.pod("chat-1"))

    assert (nodes, node_of(site, "chat-2")) == (set(NODES), freed)


def test_a_spread_over_zones_holds(site):
    spread = [{**about("web", ZONE), "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}]

    names = [create(site, f"web-{n}", "web", topologySpreadConstraints=spread) for n in range(6)]

    assert Counter(node_of(site, name) for name in names) == dict.fromkeys(NODES, 3)


def test_affinity_to_nodes_and_to_pods_outweighs_packing(site):
    create(site, "busy", gpus=4, affinity={"nodeAffinity": {REQUIRED: in_zone("b", "NotIn")}})
    create(site, "cache", gpus=0, queue=None, nodeName="rules-b")
    assert node_of(site, "busy") == "rules-a"

    create(site, "near", affinity={"podAffinity": {REQUIRED: [about("cache")]}})

    assert node_of(site, "near") == "rules-b"


def test_a_worker_that_must_be_beside_its_gangs_master_starts_with_it(site):
    near = {"affinity": {"podAffinity": {REQUIRED: [about("master", ZONE)]}}}
    for name, spec in (("master", None), ("worker", near)):
        manifest = pod(name, spec=spec, gang="pt", gang_size=2)
        manifest["metadata"]["labels"]["app"] = name
        site.kubernetes.request("POST", f"/api/v1/namespaces/{site.team}/pods", manifest)

    assert node_of(site, "master") == node_of(site, "worker")


def test_a_pod_waits_for_its_claim_and_goes_to_the_zone_of_its_volume(site):
    request, size = site.kubernetes.request, {"storage": "1Gi"}
    create(site, "busy", nodeSelector={ZONE: "a"})
    create(site, "reader", volumes=[{"name": "d", "persistentVolumeClaim": {"claimName": "data"}}])
    until(lambda: "unbound volume claim data" in site.events("reader"))
    common = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    volume = {"capacity": size, "local": {"path": "/d"}, "nodeAffinity": {"required": in_zone("b")}}
    claim = {"volumeName": "in-b", "resources": {"requests": size}}
    bound = {"name": "data", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}

    request(
        "POST", "/api/v1/persistentvolumes", {"metadata": {"name": "in-b"}, "spec": common | volume}
    )
    claims = f"/api/v1/namespaces/{site.team}/persistentvolumeclaims"
    request("POST", claims, {"metadata": bound, "spec": common | claim})

    assert node_of(site, "reader") == "rules-b"


def test_a_launcher_that_must_stay_on_a_cpu_node_runs_there(site):
    site.kubernetes.add_node("rules-cpu", 0, {"kind": "cpu"})
    gang = {"gang": "mpi", "gang_size": 3}
    site.create("launcher", gpus=0, spec={"nodeSelector": {"kind": "cpu"}}, **gang)
    for rank in range(2):
        site.create(f"worker-{rank}", gpus=2, **gang)

    assert node_of(site, "worker-0") == node_of(site, "worker-1")
    assert until(lambda: site.pod("launcher")["spec"].get("nodeName")) == "rules-cpu"


def test_a_node_that_kube_scheduler_refused_is_not_tried_again(site):
    """Tidelane does not look at host ports, so it packs the second pod beside the first."""
    main = {**pod("")["spec"]["containers"][0], "ports": [{"containerPort": 80, "hostPort": 80}]}
    taken = node_of(site, create(site, "first", containers=[main]))
    maps = f"/api/v1/namespaces/{site.team}/configmaps"
    made = site.kubernetes.request("POST", maps, {"metadata": {"name": "controller"}})
    owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": "controller"}
    owner["uid"] = made["metadata"]["uid"]
    create(site, "second", owner=owner, containers=[main])
    until(lambda: site.pod("second") is None, 60)

    create(site, "successor", owner=owner, containers=[main])

    assert node_of(site, "successor") != taken


def test_work_without_room_makes_an_autoscaler_add_a_node_but_not_beyond_quota(site):
    def placeholders():
        return site.kubernetes.pods(site.work, "tidelane.dev/placeholder")

    limited = {"type": "queue", "name": "small", "limit": 8}
    site.live.client.apply([{**site.pool, "autoscale": True}, limited])
    for name in ("fits-a", "fits-b"):
        site.running(create(site, name, gpus=8))
    assert not placeholders()

    for name in ("more", "over-quota"):
        create(site, name, gpus=8, queue="small")

    (waiting,) = until(lambda: [p for p in placeholders() if "Unschedulable" in json.dumps(p)])
    until(lambda: site.events("over-quota"))
    assert len(placeholders()) == 1
    selector = waiting["spec"]["nodeSelector"]
    assert selector[POOL_LABEL] == "rules"
    site.add_node("rules-new", 8, selector)  # As an autoscaler would.
    assert node_of(site, "more") == "rules-new"
    assert not placeholders()
