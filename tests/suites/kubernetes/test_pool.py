"""Borrowing, placing and admitting, on API-only nodes."""

import json

import pytest

from harness.installation import H100, POOL_LABEL, Installation, path_of, pod, seat_of
from harness.kubernetes_calls import ApiError
from harness.live import Live, until

GPU_TAINT = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
ZONE = "topology.kubernetes.io/zone"


@pytest.fixture(scope="module")
def site(kubernetes, tmp_path_factory):
    with Live(tmp_path_factory.mktemp("pool")) as live:
        live.start("server", "server", "--port=0")
        with Installation(kubernetes, live, "lab", idle_timeout="1s") as installation:
            opted_in = {POOL_LABEL: "lab", **H100}
            kubernetes.add_node("lab-0-private", labels=H100)
            kubernetes.add_node("lab-0-tainted", 8, opted_in, [{**GPU_TAINT, "key": "upkeep"}])
            kubernetes.add_node("lab-0-busy", 8, opted_in)
            stranger(installation, "gpu-user", "lab-0-busy", {"nvidia.com/gpu": "1"})
            installation.add_node("lab-a", 4, {ZONE: "east"}, [GPU_TAINT])
            installation.add_node("lab-b", 4, {ZONE: "west"})
            yield installation


@pytest.fixture(autouse=True)
def _empty_afterwards(site):
    yield
    for each in site.kubernetes.pods(site.team):
        site.remove(each)
    for workload in site.live.client.workloads():
        site.live.client.cancel(workload.id)
    until(lambda: not site.live.client.workloads(), 60)


def stranger(site, name, node, limits):
    manifest = pod(name, queue=None, spec={"nodeName": node})
    manifest["spec"]["containers"][0]["resources"] = {"limits": limits}
    return site.kubernetes.request("POST", "/api/v1/namespaces/default/pods", manifest)


def node_view(site, name):
    return next(node for node in site.live.client.nodes() if node.name == name)


def refusal(call, *arguments, **keywords):
    with pytest.raises(ApiError) as refused:
        call(*arguments, **keywords)
    return str(refused.value)


def test_it_borrows_only_what_is_offered_and_needed_and_returns_it(site):
    assert not site.holders()

    site.create("east", gpus=3, spec={"nodeSelector": {ZONE: "east"}})

    assert seat_of(site.running("east")) == ("lab-a", "0,1,2")
    (holder,) = site.holders()
    assert holder["spec"]["nodeName"] == "lab-a"
    assert holder["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "4"}
    site.create("anywhere", gpus=4)
    assert seat_of(site.running("anywhere")) == ("lab-b", "0,1,2,3")
    site.create("third", gpus=4)
    until(lambda: "GPU" in site.events("third"))
    assert len(site.holders()) == 2
    for name in ("third", "east", "anywhere"):
        site.remove(site.pod(name))
    until(lambda: not site.holders())


def test_other_pods_requests_and_the_nodes_labels_count(site):
    neighbour = stranger(site, "neighbour", "lab-a", {"cpu": "60", "memory": "12Gi"})
    rdma = {"rdma/hca": "2"}
    status = {"status": {"capacity": rdma, "allocatable": rdma}}
    site.kubernetes.request("PATCH", "/api/v1/nodes/lab-b/status", status)
    until(lambda: node_view(site, "lab-a").cpu == 4 and node_view(site, "lab-b").resources)

    site.live.client.submit(
        {"name": "wide", "run": "true", "gpu": 1, "cpu": 8, "resources": {"rdma.hca": 1}}
    )

    assert list(site.live.reaches("wide", "running").gpus) == ["lab-b"]
    resources = site.made()[0]["spec"]["containers"][0]["resources"]
    assert (resources["limits"], resources["requests"]["cpu"]) == ({"rdma/hca": "1"}, "8")
    assert node_view(site, "lab-a").labels["zone"] == "east"
    site.remove(neighbour)


def test_a_cordon_stops_new_work_and_leaves_running_work_alone(site):
    west = {"nodeSelector": {ZONE: "west"}}
    site.create("old", spec=west)
    before = site.running("old")
    site.kubernetes.run("kubectl", "cordon", "lab-b")
    until(lambda: "cordoned" in node_view(site, "lab-b").reason)

    site.create("new", spec=west)

    until(lambda: site.events("new"))
    assert (site.pod("old"), seat_of(site.pod("new"))) == (before, None)
    site.kubernetes.run("kubectl", "uncordon", "lab-b")
    site.running("new")


def test_a_gang_folds_onto_the_fewest_nodes_with_its_launcher(site):
    site.create("launcher", gpus=0, gang="mpi", gang_size=5)
    for rank in range(4):
        site.create(f"worker-{rank}", gpus=2, gang="mpi", gang_size=5)

    seats = [seat_of(site.running(f"worker-{rank}")) for rank in range(4)]

    assert sorted(seats) == [(n, d) for n in ("lab-a", "lab-b") for d in ("0,1", "2,3")]
    assert seat_of(site.running("launcher")) == (seats[0][0], "")
    site.finish(site.pod("worker-3"), code=5)
    assert site.live.reaches(f"{site.team}@lab/mpi", "failed").exit_code == 5
    until(lambda: [p["metadata"]["name"] for p in site.kubernetes.pods(site.team)] == ["worker-3"])


def test_the_members_of_a_specs_gang_meet_at_the_first_ones_name(site):
    site.live.client.submit({"name": "ddp", "run": "torchrun train.py", "gpu": 4, "nodes": 2})
    site.live.reaches("ddp", "running")

    bodies = [each["spec"] for each in site.made()]

    envs = [{v["name"]: v.get("value") for v in body["containers"][0]["env"]} for body in bodies]
    assert [env["NODE_RANK"] for env in envs] == ["0", "1"]
    first = f"{bodies[0]['hostname']}.{bodies[0]['subdomain']}.{site.work}.svc"
    assert {env["MASTER_ADDR"] for env in envs} == {first}
    service = f"/api/v1/namespaces/{site.work}/services/{bodies[0]['subdomain']}"
    selector = site.kubernetes.request("GET", service)["spec"]["selector"]
    assert selector.items() <= site.made()[0]["metadata"]["labels"].items()


def test_a_refused_pod_says_why_in_describe_and_starts_once_it_may(site):
    site.create("early", queue="research")

    until(lambda: site.events("early"))

    described = site.kubernetes.run("kubectl", "describe", "pod/early", "-n", site.team).stdout
    assert 'there is no queue "research"' in described
    site.live.client.apply([{"type": "queue", "name": "research"}])
    site.running("early")


def test_policy_applies_to_pods_and_cancelling_one_deletes_it(site):
    rule = {"validate": "workload.gpus <= 2", "message": "Two GPUs at most."}
    site.live.client.apply([{"type": "policy", "name": "small", **rule}])
    site.create("large", gpus=4)
    site.create("small", gpus=2)

    until(lambda: "Two GPUs at most." in site.events("large"))
    site.running("small")
    site.live.client.cancel(f"{site.team}@lab/small")

    until(lambda: site.pod("small") is None)
    site.remove(site.pod("large"))
    site.live.client.delete("policy", "small")


def test_a_spec_may_not_mount_what_the_chart_has_not_opened(site):
    site.live.client.submit({"name": "nosy", "run": "true", "gpu": 1, "volumes": ["/etc:/node"]})

    until(lambda: "work.hostPaths" in site.live.client.describe("nosy").reason)
    assert not site.made()


def test_users_cannot_choose_their_devices_or_lift_the_gate(site):
    request = site.kubernetes.request
    assert "tidelane.dev/devices is not yours" in refusal(site.create, "a", devices="0")
    assert "not yours" in refusal(site.create, "a", queue=None, devices="0")
    path = path_of(site.create("waiting", queue="absent"))

    devices = {"metadata": {"annotations": {"tidelane.dev/devices": "0"}}}
    assert "not yours" in refusal(request, "PATCH", path, devices)
    assert "only Tidelane" in refusal(request, "PATCH", path, {"spec": {"schedulingGates": None}})
    unlabelled = {"metadata": {"labels": {"tidelane.dev/queue": None}}}
    assert "cannot change" in refusal(request, "PATCH", path, unlabelled)


def test_a_pods_manifest_can_be_applied_again(site):
    def apply(gpus):
        manifest = pod("again", gpus, queue="absent", offload="driver", gpu_memory="1GiB")
        manifest["spec"]["containers"][0]["resources"]["limits"]["memory"] = "1Gi"
        text = json.dumps({"apiVersion": "v1", "kind": "Pod", **manifest})
        return site.kubernetes.apply(text, "-n", site.team, "--validate=false", check=False)

    assert apply(2).stderr == ""
    before = site.pod("again")["spec"]

    assert apply(2).stderr == ""
    assert "cannot change. Make a new pod" in apply(3).stderr
    assert site.pod("again")["spec"] == before


def test_a_cron_jobs_label_goes_to_its_jobs_until_it_is_removed(site):
    request, path = site.kubernetes.request, f"/apis/batch/v1/namespaces/{site.team}/cronjobs"
    job = {"spec": {"template": {"spec": pod("")["spec"]}}}
    spec = {"schedule": "@daily", "suspend": True, "jobTemplate": job}
    metadata = pod("nightly")["metadata"]

    made = request("POST", path, {"metadata": metadata, "spec": spec})
    changed = request("PATCH", f"{path}/nightly", {"metadata": {"labels": None}})

    assert made["spec"]["jobTemplate"]["metadata"]["labels"] == metadata["labels"]
    assert "labels" not in changed["spec"]["jobTemplate"]["metadata"]
    misspelt = {"metadata": pod("other", gpu_memroy="1GiB")["metadata"], "spec": spec}
    assert "gpu-memroy" in refusal(request, "POST", path, misspelt)


def test_the_webhook_leaves_other_pods_alone_even_while_it_is_down(site):
    request = site.kubernetes.request
    path = path_of(site.create("waiting", queue="absent"))
    site.live.kill("lab-webhook")
    try:
        outside = request("POST", "/api/v1/namespaces/default/pods?dryRun=All", pod("outside"))
        plain = request("POST", f"{path.rpartition('/')[0]}?dryRun=All", pod("p", queue=None))
        request("PATCH", path, {"metadata": {"labels": {"colour": "blue"}}})
        assert "failed calling webhook" in refusal(site.create, "labelled")
    finally:
        site.live.start("lab-webhook")

    for untouched in (outside, plain):
        assert "schedulingGates" not in untouched["spec"]
        assert untouched["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "1"}


def test_the_charts_accounts_can_do_no_more_than_their_jobs(site):
    request = site.kubernetes.request
    server, agent = (site.kubernetes.token("lab", f"lab-{part}") for part in ("server", "agent"))
    outsider = "/api/v1/namespaces/default/pods/gpu-user"
    team = f"/api/v1/namespaces/{site.team}"

    assert "not labelled" in refusal(request, "DELETE", outsider, token=server)
    assert "403" in refusal(request, "POST", f"{team}/pods", pod("a"), token=server)
    assert "403" in refusal(request, "GET", f"/api/v1/namespaces/{site.work}/secrets", token=server)
    assert "403" in refusal(request, "DELETE", outsider, token=agent)


def test_only_an_agents_own_identity_joins(site):
    def join(token):
        return site.live.http(f"{site.live.access['url']}/api/v1/pools/lab/join", b"", token)

    assert join(site.agent_token("lab-a", account="server"))[0] == 403
    assert join(site.agent_token("lab-a", audience="another"))[0] == 401
    assert "not labelled" in json.loads(join(site.agent_token("lab-0-private"))[1])["error"]


def test_one_server_has_two_pools_with_their_own_credentials(site):
    with Installation(site.kubernetes, site.live, "far", node_prefix="far.") as far:
        far.add_node("gpu-1", gpus=2)

        far.create("remote")
        site.create("near")

        assert seat_of(far.running("remote"))[0] == "gpu-1"
        assert seat_of(site.running("near"))[0] in ("lab-a", "lab-b")
        assert list(site.live.client.describe("far-team@far/remote").gpus) == ["far.gpu-1"]
        site.remove(far.pod("remote"))
        site.live.reaches("far-team@far/remote", "cancelled")
