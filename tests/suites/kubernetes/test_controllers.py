"""Pods in the shape that well-known controllers give them, on API-only nodes.

The Job, Deployment and StatefulSet controllers are real. The others are not run.
"""

import json
from collections import Counter
from contextlib import contextmanager

import pytest

from harness.installation import Installation, path_of, pod, seat_of
from harness.live import Live, until
from harness.manifests import LWS, controller, model_server, settings

JOBSET = "jobset.sigs.k8s.io/"
GRANT = {"type": "grant", "name": "serving", "to": ["*"], "online": True}


@pytest.fixture(scope="module")
def site(kubernetes, tmp_path_factory):
    kubernetes.ensure_started("controllers")
    with Live(tmp_path_factory.mktemp("controllers")) as live:
        live.start("server", "server", "--port=0")
        with Installation(kubernetes, live, "ctl") as installation:
            installation.add_node("ctl-a")
            installation.add_node("ctl-b")
            yield installation


@pytest.fixture(autouse=True)
def _empty_afterwards(site):
    yield
    for group, kind in (("batch", "jobs"), ("apps", "deployments"), ("apps", "replicasets")):
        path = f"/apis/{group}/v1/namespaces/{site.team}/{kind}"
        site.kubernetes.request("DELETE", path, {"propagationPolicy": "Background"})

    def is_empty():
        for each in (pods := site.kubernetes.pods(site.team)):
            site.remove(each)
        return not (pods or site.live.client.workloads())

    until(is_empty, 60)


def create(site, name, gpus, labels, annotations=None, env=None, **own):
    manifest = pod(name, gpus, **own)
    manifest["metadata"]["labels"] |= labels
    manifest["metadata"]["annotations"] |= annotations or {}
    variables = [{"name": key, "value": value} for key, value in (env or {}).items()]
    manifest["spec"]["containers"][0]["env"] = variables
    site.kubernetes.request("POST", f"/api/v1/namespaces/{site.team}/pods", manifest)


def running(site, count, selector=""):
    def pods():
        found = site.kubernetes.pods(site.team, selector)
        live = [each for each in found if "deletionTimestamp" not in each["metadata"]]
        live = [each for each in live if each["status"]["phase"] == "Running"]
        return len(live) == count and {each["metadata"]["name"]: each for each in live}

    return until(pods, 60)


def apply(site, manifest):
    return site.kubernetes.apply(manifest, "-n", site.team).stdout


def test_a_deployment_without_a_grant_is_told_and_outranks_ungranted_training(site):
    apply(site, controller("Deployment", "vllm", model_server(gpus=8), replicas=2))
    before = running(site, 2)

    site.create("trainer", priority=10)

    until(lambda: site.events("trainer"))
    assert seat_of(site.pod("trainer")) is None
    assert running(site, 2).keys() == before.keys()
    assert "not granted the online tier" in site.events(next(iter(before)))


def test_each_group_of_a_leader_worker_set_is_a_gang_and_is_online(site):
    site.live.client.apply([GRANT])

    def add(name, group):
        create(
            site, name, 8, {LWS + "name": "llm", LWS + "group-index": group}, {LWS + "size": "2"}
        )

    add("llm-0", "0")
    add("llm-1", "1")
    until(lambda: "its gang llm-1 has 1 of 2 pods" in site.events("llm-1"))
    add("llm-0-1", "0")
    assert running(site, 2).keys() == {"llm-0", "llm-0-1"}

    site.create("trainer", priority=10)
    until(lambda: site.events("trainer"))
    assert running(site, 2).keys() == {"llm-0", "llm-0-1"}


def test_a_group_that_can_be_no_gang_starts_one_by_one_and_is_told(site):
    labels, size = {LWS + "name": "odd", LWS + "group-index": "0"}, {LWS + "size": "2"}
    create(site, "odd-0", 1, labels, size, priority=1)
    create(site, "odd-0-1", 1, labels, size, priority=2)

    running(site, 2)

    until(lambda: "start one by one" in site.events("odd-0"))


def test_eleven_pods_run_on_two_nodes(site):
    marks = settings(gang="eleven")
    apply(site, controller("Job", "eleven", pod(""), annotations=marks, parallelism=11))

    seats = [seat_of(each) for each in running(site, 11).values()]

    assert len(set(seats)) == 11
    assert sorted(Counter(node for node, _ in seats).values()) == [5, 6]


def test_a_gang_that_only_prefers_to_be_apart_fits_on_fewer_nodes(site):
    term = {"labelSelector": {"matchLabels": {"app": "apart"}}, "topologyKey": "zone"}
    weighted = {"weight": 1, "podAffinityTerm": term}
    rule = {"preferredDuringSchedulingIgnoredDuringExecution": [weighted]}
    template, marks = pod("", spec={"affinity": {"podAntiAffinity": rule}}), settings(gang="apart")
    apply(site, controller("Job", "apart", template, annotations=marks, parallelism=3))

    running(site, 3)


def test_an_elastic_pytorchjob_starts_at_its_minimum_with_pods_of_two_sizes(site):
    labels, env = {"training.kubeflow.org/job-name": "pt"}, {"PET_NNODES": "3:4"}
    create(site, "pt-master-0", 2, labels, env=env)
    create(site, "pt-worker-0", 4, labels, env=env)
    until(lambda: "its gang pt has 2 of 3 pods" in site.events("pt-master-0"))
    create(site, "pt-worker-1", 4, labels, env=env)
    seats = [seat_of(each) for each in running(site, 3).values()]

    create(site, "pt-worker-2", 2, labels, env=env)

    running(site, 4)
    assert [len(devices.split(",")) for _, devices in seats] == [2, 4, 4]
    assert len({(node, gpu) for node, devices in seats for gpu in devices.split(",")}) == 10


def test_a_written_gang_may_span_the_groups_of_a_leader_worker_set(site):
    for name, group in (("all-0", "0"), ("all-0-1", "0"), ("all-1", "1"), ("all-1-1", "1")):
        labels = {LWS + "name": "all", LWS + "group-index": group}
        create(site, name, 1, labels, {LWS + "size": "2"}, gang="all", gang_size=4)

    running(site, 4)


def add_job_of_jobset(site, index, jobs, template, **spec):
    labels = {"jobset-name": "js", "replicatedjob-name": "node", "replicatedjob-replicas": jobs}
    job = json.loads(controller("Job", f"js-node-{index}", template, **spec))
    job["spec"]["template"]["metadata"]["labels"] |= {JOBSET + k: str(v) for k, v in labels.items()}
    apply(site, json.dumps(job))


def test_the_jobs_of_a_jobset_start_together(site):
    add_job_of_jobset(site, 0, 2, pod("", 4), parallelism=2, completions=2)
    first = until(lambda: site.kubernetes.pods(site.team))[0]["metadata"]["name"]
    until(lambda: "its gang js-node has 2 of 4 pods" in site.events(first))
    add_job_of_jobset(site, 1, 2, pod("", 4), parallelism=2, completions=2)

    running(site, 4)


def test_a_job_of_a_jobset_runs_again_when_the_other_has_succeeded(site):
    for index in range(2):
        add_job_of_jobset(site, index, 2, pod(""))
    done, failing = running(site, 2).values()

    site.finish(done)
    site.finish(failing, code=1)

    until(lambda: len(site.kubernetes.pods(site.team)) == 3, 60)
    (again,) = running(site, 1)
    assert "one by one" not in site.events(again)


@contextmanager
def as_upgraded(site):
    """The release's chart noted neither of these."""
    path = f"/api/v1/namespaces/{site.work}/podtemplates/work"
    before = site.kubernetes.request("GET", path)["metadata"]["annotations"]
    absent = dict.fromkeys(("tidelane.dev/controller-gangs", "tidelane.dev/intercept-ports"))
    site.kubernetes.request("PATCH", path, {"metadata": {"annotations": absent}})
    try:
        yield
    finally:
        site.kubernetes.request("PATCH", path, {"metadata": {"annotations": before}})


def test_after_an_upgrade_a_jobset_larger_than_the_pool_still_runs_in_turns(site):
    with as_upgraded(site):
        for index in range(3):
            add_job_of_jobset(site, index, 3, pod("", 8))

        running(site, 2)


def test_a_port_that_no_agent_may_intercept_is_refused_with_the_setting(site):
    site.live.client.apply([GRANT])
    with as_upgraded(site):
        apply(site, controller("Deployment", "new", model_server(), annotations=settings(port=80)))

        name = until(lambda: site.kubernetes.pods(site.team))[0]["metadata"]["name"]
        until(lambda: "agent.interceptPorts=true" in site.events(name))


def test_a_ray_cluster_grows_and_shrinks_around_its_gang(site):
    def add(name, gpus):
        create(site, name, gpus, {"ray.io/cluster": "ray"}, gang="ray", gang_size=2)

    add("ray-head", 0)
    add("ray-w1", 1)
    running(site, 2)
    add("ray-w2", 1)
    running(site, 3)

    site.kubernetes.request("DELETE", path_of(site.pod("ray-w2")))

    until(lambda: [each.name for each in site.live.client.workloads()] == ["ray"])
    assert running(site, 2).keys() == {"ray-head", "ray-w1"}


def test_a_failed_index_runs_again_when_the_rest_of_its_gang_has_succeeded(site):
    shape = {"parallelism": 2, "completions": 2, "completionMode": "Indexed"}
    apply(site, controller("Job", "ddp", pod(""), annotations=settings(gang="ddp"), **shape))
    first, second = running(site, 2).values()

    site.finish(first)
    site.finish(second, code=1)

    until(lambda: len(site.kubernetes.pods(site.team)) == 3, 60)
    (again,) = running(site, 1)
    assert again.startswith("ddp-1-")


def test_an_evicted_job_keeps_its_place_and_meets_no_back_off(site):
    site.create("other", gpus=8, priority=9)
    apply(site, controller("Job", "early", pod("", 8), backoffLimit=0))
    running(site, 2)
    site.create("late", gpus=8)
    until(lambda: site.events("late"))

    for turn in range(4):  # The back-off would be 10, 20, 40 and then 80 s.
        (before,) = running(site, 1, "app=early")
        site.create(urgent := f"urgent-{turn}", gpus=8, priority=5)
        site.running(urgent)
        until(lambda: any(w.name.startswith("early") and w.name != before for w in waiting(site)))  # noqa: B023
        site.finish(site.pod(urgent))

    running(site, 1, "app=early")
    assert seat_of(site.pod("late")) is None


def waiting(site):
    return [each for each in site.live.client.workloads() if each.state == "pending"]


@pytest.mark.parametrize(
    "own",
    [
        {"podReplacementPolicy": "TerminatingOrFailed"},
        {
            "podFailurePolicy": {
                "rules": [{"action": "FailJob", "onExitCodes": {"operator": "In", "values": [42]}}]
            }
        },
    ],
)
def test_applying_an_unchanged_job_again_changes_nothing(site, own):
    manifest = controller("Job", "again", pod(""), **own)
    path = f"/apis/batch/v1/namespaces/{site.team}/jobs/again"
    apply(site, manifest)
    before = site.kubernetes.request("GET", path)["spec"]

    apply(site, manifest)

    assert site.kubernetes.request("GET", path)["spec"] == before
