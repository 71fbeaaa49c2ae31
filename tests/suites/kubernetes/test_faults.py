"""Recovery, on two API-only nodes of two GPUs each. Throughout, no GPU may have two pods."""

import threading
from collections import Counter

import pytest

from harness.api_relay import ApiRelay
from harness.installation import Installation, path_of, pod, seat_of
from harness.live import Live, until
from tidelane.host.listening import free_port

NODES = ("faults-a", "faults-b")
ON_A = {"nodeSelector": {"kubernetes.io/hostname": "faults-a"}}


@pytest.fixture(scope="module")
def relay(kubernetes):
    with ApiRelay(kubernetes) as relay:
        yield relay


@pytest.fixture(scope="module")
def site(kubernetes, relay, tmp_path_factory):
    with Live(tmp_path_factory.mktemp("faults")) as live:
        live.start("server", "server", f"--port={free_port()}")
        with Installation(kubernetes, live, "faults", relay.url, nodes="2..2") as installation:
            for node in NODES:
                installation.add_node(node, gpus=2)
            yield installation


@pytest.fixture(autouse=True)
def _no_gpu_is_booked_twice(site, relay):
    done, doubled = threading.Event(), set()

    def audit():
        pinned = "/api/v1/pods?labelSelector=tidelane.dev/allocation"
        for pods in site.kubernetes.follow(pinned, done):
            doubled.update(gpu for gpu, count in bookings(pods.values()).items() if count > 1)

    threading.Thread(target=audit, daemon=True).start()
    yield
    relay.mode = "open"
    for each in site.kubernetes.pods(site.team):
        site.remove(each)
    for workload in site.live.client.workloads():
        site.live.client.cancel(workload.id)
    until(lambda: not site.live.client.workloads(), 60)
    done.set()
    assert not doubled


def bookings(pods):
    marks = (
        each["metadata"].get("annotations", {})
        for each in pods
        if each["status"]["phase"] in ("Pending", "Running")
    )
    return Counter(
        (mark["tidelane.dev/node"], device)
        for mark in marks
        if mark.get("tidelane.dev/node") in NODES
        for device in mark["tidelane.dev/devices"].split(",")
    )


def create(site, *names):
    for name in names:
        site.create(name)


def all_get_their_turn(site, *names):
    """More pods than GPUs: as some finish, every one of them must come to run."""
    waiting = set(names)

    def finish_those_that_run():
        for each in site.kubernetes.pods(site.team):
            if each["status"]["phase"] == "Running":
                site.finish(each)
                waiting.discard(each["metadata"]["name"])
        return not waiting

    until(finish_those_that_run, 120)


def node_view(site, name):
    return next((node for node in site.live.client.nodes() if node.name == name), None)


def holder_on(site, node):
    bound = (h for h in site.holders() if h["spec"].get("nodeName") == node)
    return next((h for h in bound if "deletionTimestamp" not in h["metadata"]), None)


def test_an_expired_watch_is_listed_anew(site, relay):
    create(site, "a", "b", "c", "d")
    first = [site.running(name) for name in "abcd"]
    relay.mode = "deaf"
    site.remove(first[0])
    create(site, "e", "f")

    relay.mode = "open"
    relay.expire_watches()

    all_get_their_turn(site, *"bcdef")
    assert relay.seen[410]


def test_a_pod_is_kept_when_its_agent_tells_of_its_end_before_the_watch(site, relay):
    site.create("done", gpus=2, spec=ON_A)
    done = site.running("done")
    site.create("next", gpus=2, spec=ON_A)
    until(lambda: len(site.live.client.workloads()) == 2)
    relay.mode = "deaf"

    site.finish(done)

    site.running("next")
    assert site.pod("done")["status"]["phase"] == "Succeeded"
    relay.mode = "open"
    relay.expire_watches()


def test_it_waits_as_long_as_a_throttling_server_asks(site, relay):
    relay.mode = "hung"  # Or the count below would grow with the time that creating takes.
    create(site, "a", "b", "c", "d", "e")
    relay.mode = "throttling"
    until(lambda: relay.seen[429] > 4)

    relay.mode = "open"

    all_get_their_turn(site, *"abcde")
    assert relay.seen[429] < 60


def test_its_own_death_between_a_write_and_the_answer(site, relay):
    create(site, "a", "b")
    before = [seat_of(site.running(name)) for name in "ab"]
    relay.mode = "hung"
    site.live.client.submit({"name": "spec", "run": "true", "gpu": 1})
    (made,) = until(site.made)
    assert made["spec"]["schedulingGates"]

    site.live.kill("server")
    relay.mode = "open"
    create(site, "c", "d")
    site.live.start("server")

    site.live.reaches("spec", "running", 60)
    assert [each["metadata"]["uid"] for each in site.made()] == [made["metadata"]["uid"]]
    assert [seat_of(site.pod(name)) for name in "ab"] == before
    assert len(site.holders()) == 2
    all_get_their_turn(site, *"abcd")


def test_a_hung_api_server_holds_up_no_other_pool(site, relay):
    live = site.live
    live.start("local", "agent", "--name=local", "--emulate-gpus=L4:1")
    relay.mode = "hung"
    live.client.submit({"name": "stuck", "run": "true", "gpu": "H100:1"})
    until(site.made)

    live.submit("quick", "true", gpu="L4:1")

    live.reaches("quick", "succeeded")
    assert live.client.describe("stuck").state == "starting"
    relay.mode = "open"
    live.reaches("stuck", "running", 60)
    live.client.drain("local")


def test_a_refused_binding_frees_the_gpus_and_leaves_no_pod_behind(site):
    main = pod("", gpus=2)["spec"]["containers"][0]
    main["resources"]["limits"]["ephemeral-storage"] = "1Gi"  # Which the node does not offer.
    site.create("picky", spec=ON_A | {"containers": [main]})
    until(lambda: not site.pod("picky")["spec"].get("schedulingGates"))

    site.create("plain", gpus=2, spec=ON_A)

    site.running("plain")
    assert site.pod("picky") is None
    assert "would not bind" in site.live.client.describe(f"{site.team}@faults/picky").reason


def test_a_deleted_holder_is_replaced_and_the_work_stays(site):
    site.create("steady", spec=ON_A)
    before, holder = site.running("steady"), holder_on(site, "faults-a")

    site.remove(holder)

    until(lambda: holder_on(site, "faults-a") not in (None, holder))
    site.create("second", spec=ON_A)
    site.running("second")
    assert site.pod("steady") == before


def test_a_spec_whose_pod_is_deleted_runs_again_without_using_a_retry(site):
    site.live.client.submit({"name": "patient", "run": "true", "gpu": 1, "retries": 0})
    site.live.reaches("patient", "running")
    (first,) = site.made()

    site.kubernetes.request("DELETE", path_of(first))

    until(lambda: [p for p in site.made() if p["metadata"]["name"] != first["metadata"]["name"]])
    site.live.reaches("patient", "running")


def test_an_api_server_restart(site):
    create(site, "a", "b", "c", "d", "e")
    site.running("a")

    site.kubernetes.restart_apiserver()

    site.create("f")
    all_get_their_turn(site, *"abcdef")


def test_work_on_a_deleted_node_moves(site):
    site.live.client.submit({"name": "mover", "run": "true", "gpu": 2})
    (lost,) = site.live.reaches("mover", "running").gpus
    (other,) = set(NODES) - {lost}

    site.nodes.remove(lost)
    site.live.kill(lost)
    site.kubernetes.request("DELETE", f"/api/v1/nodes/{lost}")

    until(lambda: list(site.live.client.describe("mover").gpus) == [other], 60)
    until(lambda: [each["spec"].get("nodeName") for each in site.made()] == [other])
    assert node_view(site, lost) is None
    assert holder_on(site, lost) is None


def test_work_leaves_a_node_whose_gpus_went_to_another_pod(site, relay):
    site.create("tenant")
    node, _ = seat_of(site.running("tenant"))
    relay.mode = "hung"
    site.remove(holder_on(site, node))
    rival = pod("rival", queue=None, spec={"nodeName": node})
    site.kubernetes.request("POST", f"/api/v1/namespaces/{site.team}/pods", rival)

    relay.mode = "open"

    until(lambda: site.pod("tenant") is None)
    until(lambda: node_view(site, node).state == "closed" and not holder_on(site, node))
