"""Virtual machines of KubeVirt's shape on API-only nodes. A stand-in plays its controller."""

import json
import time

import pytest

from harness import kubevirt
from harness.installation import Installation
from harness.kubernetes_calls import ApiError
from harness.kubevirt import H100, NIC, VirtController, machine
from harness.live import Live, until
from tidelane.host.listening import free_port

GRANT = {"type": "grant", "name": "serving", "to": ["*"], "online": True}
MODEL = "GH100_H100_SXM5_80GB-VFIO"
PGPU = "acme.io/pgpu"


class Site:
    """The node `vms` passes two H100 through and has no other GPU."""

    def __init__(self, installation, controller):
        self.pool, self.controller = installation, controller
        self.kubernetes, self.live = installation.kubernetes, installation.live

    def create(self, *arguments, **options):
        manifest = machine(*arguments, **options)
        return self.kubernetes.request("POST", self.controller.machines, manifest)

    def machine(self, name):
        return self.controller.listed(self.controller.machines)[name]

    def instance(self, name):
        return self.controller.listed(self.controller.instances).get(name)

    def change(self, name, **spec):
        self.kubernetes.request("PATCH", f"{self.controller.machines}/{name}", {"spec": spec})

    def reaches(self, **states):
        until(lambda: {w.name: w.state for w in self.live.client.workloads()} == states, 60)

    def json(self, *command):
        done = self.live.cli(*command, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def gpus(self, node="vms"):
        return next(each.gpus for each in self.live.client.nodes() if each.name == node)

    def is_as_written(self, created):
        """Any change to its spec, even one that was undone, makes a new generation."""
        now, before = self.machine(created["metadata"]["name"])["metadata"], created["metadata"]
        return all(
            now.get(key) == before.get(key) for key in ("generation", "labels", "annotations")
        )

    def begin_shutdown(self, run):
        """`lab` is told to give way to `chat`, and its guest takes its time."""
        created = self.create("lab", [H100] * 2, run=run)
        if run.get("runStrategy") == "Manual":
            self.controller.start("lab")
        self.reaches(lab="running")
        self.controller.slow_guests.add("lab")
        self.create("chat", tier="online")
        until(lambda: "deletionTimestamp" in self.instance("lab")["metadata"])
        return created


@pytest.fixture(scope="module")
def site(kubernetes, tmp_path_factory):
    kubevirt.define_resources(kubernetes)
    with Live(tmp_path_factory.mktemp("kubevirt")) as live:
        live.start("server", "server", f"--port={free_port()}")
        live.client.apply([GRANT])
        with (
            Installation(kubernetes, live, "virt", values={"gpuDelivery": "kubelet"}) as pool,
            VirtController(kubernetes, pool.team) as controller,
        ):
            pool.add_node("vms", gpus=0)
            kubevirt.offer(kubernetes, "vms", {H100: 2, NIC: 4})
            site = Site(pool, controller)
            until(lambda: len(site.gpus()) == 2)
            yield site


@pytest.fixture(autouse=True)
def _empty_afterwards(site):
    yield
    empty(site)


def empty(site):
    controller = site.controller
    controller.slow_guests.clear()

    def is_empty():
        for path in (controller.machines, controller.instances):
            site.kubernetes.request("DELETE", path)
        for pod in (pods := site.kubernetes.pods(site.pool.team)):
            site.pool.remove(pod)
        return not (pods or controller.listed(controller.instances) or site.live.client.workloads())

    until(is_empty, 60)


def test_a_machine_is_counted_once_in_the_fleet_search_quota_and_statements(site):
    prices = {"type": "price", "name": "h100", "gpu": "H100", "price": 3600}
    site.live.client.apply([prices, {"type": "queue", "name": "lab", "limit": {"H100": 2}}])
    site.create("desk", gpus=[H100], host_devices=[H100, NIC], queue="lab")
    site.reaches(desk="running")

    (listed,) = site.json("ps")
    assert (listed["owner"], listed["gpus"]) == ("virt-team@virt", {"vms": [0, 1]})
    assert listed["virtual_machine"]
    assert [gpu.model for gpu in site.gpus()] == [MODEL] * 2
    (hit,) = site.json("search", "type:vm model:H100 gpus:2")
    assert hit["name"] == "virt-team@virt/desk"
    site.create("more", queue="lab")
    until(
        lambda: (
            "limit" in site.live.client.describe("virt-team@virt/more").reason
            if len(site.live.client.workloads()) == 2
            else None
        )
    )
    statement = site.json("report", "cost", "--by=workload", "--queue=lab", "--start=2020-01-01")
    (line,) = statement["lines"]
    assert line["group"] == {"workload": "virt-team@virt/desk"}
    assert line["cost"] == pytest.approx(line["gpu_hours"] * 3600, abs=1e-4)
    ran_s = time.time() - listed["started_at"]
    assert 0 < line["gpu_hours"] * 3600 <= 2 * ran_s


def test_no_container_is_given_a_gpu_that_is_passed_through(site):
    refused = site.live.cli("run", "-d", "--gpu=H100", "--", "true")

    assert f"no node has any H100. The fleet has: {MODEL}" in refused.stderr


def test_a_machine_without_the_label_keeps_its_gpus_from_others(site):
    site.create("theirs", queue=None)
    until(lambda: site.gpus()[1].withheld == "given to the virtual machine virt-team/theirs")

    site.create("small")
    site.reaches(small="running")
    site.create("next")

    site.reaches(small="running", next="pending")


def test_a_running_machine_outlasts_a_restart_of_the_device_plugin(site):
    site.create("lab")
    site.reaches(lab="running")
    before = site.instance("lab")["metadata"]["uid"]

    kubevirt.offer(site.kubernetes, "vms", {H100: 0})
    until(lambda: len(site.gpus()) == 1)
    kubevirt.offer(site.kubernetes, "vms", {H100: 2})
    until(lambda: [gpu.withheld for gpu in site.gpus()] == ["", ""])

    site.reaches(lab="running")
    assert site.instance("lab")["metadata"]["uid"] == before


@pytest.mark.parametrize(
    "run",
    [{"running": True}, {"runStrategy": "RerunOnFailure"}, {"runStrategy": "Manual"}],
    ids=str,
)
def test_an_offline_machine_gives_way_and_starts_again_as_its_owner_wrote_it(site, run):
    created = site.begin_shutdown(run)
    assert site.instance("chat")["status"]["phase"] == "Scheduling", "its GPUs are not free yet"
    site.controller.slow_guests.clear()

    site.reaches(chat="running", lab="pending")
    assert site.is_as_written(created)
    site.change("chat", runStrategy="Halted")

    site.reaches(lab="running")


def test_a_machine_that_gave_way_keeps_its_place_in_the_queue(site):
    site.begin_shutdown({"runStrategy": "Always"})
    site.create("later", [H100] * 2)
    site.reaches(lab="stopping", chat="pending", later="pending")
    site.controller.slow_guests.clear()
    site.reaches(lab="pending", chat="running", later="pending")

    site.change("chat", runStrategy="Halted")

    site.reaches(lab="running", later="pending")


def test_a_machine_starts_again_while_no_server_is_up(site):
    site.begin_shutdown({"runStrategy": "Manual"})
    first = site.instance("lab")["metadata"]["uid"]

    site.live.kill("server")
    try:
        site.controller.slow_guests.clear()
        until(lambda: (now := site.instance("lab")) and now["metadata"]["uid"] != first)
    finally:
        site.live.start("server")

    site.reaches(chat="running", lab="pending")


@pytest.mark.parametrize("strategy", ["RerunOnFailure", "Always"])
def test_a_machine_that_its_owner_stops_meanwhile_stays_off(site, strategy):
    site.begin_shutdown({"runStrategy": strategy})

    site.controller.stop("lab")
    site.controller.slow_guests.clear()

    until(lambda: site.instance("lab") is None)
    site.reaches(chat="running")
    site.change("chat", runStrategy="Halted")
    site.reaches()
    assert site.instance("lab") is None


def test_an_owner_can_stop_a_machine_while_the_webhook_is_down(site):
    site.create("lab")
    site.reaches(lab="running")
    path, tier = f"{site.controller.machines}/lab", {"annotations": {"tidelane.dev/tier": "online"}}

    site.live.kill("virt-webhook")
    try:
        site.controller.stop("lab")
        with pytest.raises(ApiError, match="failed calling webhook"):
            site.kubernetes.request("PATCH", path, {"metadata": tier})
    finally:
        site.live.start("virt-webhook")

    site.reaches()


def test_a_guest_that_has_shut_itself_down_is_not_run_again(site):
    site.create("lab", [H100] * 2, run={"runStrategy": "Once"})
    until(lambda: (site.instance("lab") or {}).get("status", {}).get("phase") == "Running", 60)
    ended = {"status": {"phase": "Succeeded"}}
    site.kubernetes.request("PATCH", f"{site.controller.instances}/lab", ended)
    first = site.instance("lab")["metadata"]["uid"]

    site.create("chat", tier="online")

    until(
        lambda: site.instance("chat") and site.instance("chat").get("status", {}).get("nodeName"),
        60,
    )
    assert site.instance("lab")["metadata"]["uid"] == first
    site.reaches(chat="running")


def test_cancel_stops_a_machine_as_virtctl_would_and_pause_is_refused(site):
    site.create("old", [H100] * 2, run={"running": True})
    site.reaches(old="running")
    site.create("waiting")
    site.create("manual", run={"runStrategy": "RerunOnFailure"})
    site.reaches(old="running", waiting="pending", manual="pending")
    assert "virtctl pause" in site.live.cli("pause", "virt-team@virt/old").stderr

    for name in ("waiting", "manual", "old"):
        site.live.client.cancel(f"virt-team@virt/{name}")

    until(lambda: not site.controller.listed(site.controller.instances))
    assert site.machine("old")["spec"]["running"] is False
    assert site.machine("waiting")["spec"]["runStrategy"] == "Halted"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"gpu": "0.5"}, "does not apply to a virtual"), ({"preemption": "suspend"}, "be paused")],
)
def test_what_a_machine_cannot_do_is_refused_when_it_is_applied(site, settings, cause):
    with pytest.raises(ApiError, match=cause):
        site.create("odd", **settings)


def test_the_server_may_not_touch_machines_in_other_namespaces(site):
    site.kubernetes.add_namespace("virt-other")
    path = f"{kubevirt.GROUP}/namespaces/virt-other/virtualmachines"
    site.kubernetes.request("POST", path, machine("theirs", queue=None))
    token, halt = site.kubernetes.token("virt", "virt-server"), {"spec": {"runStrategy": "Halted"}}

    for part, patch in (("", halt), ("/status", {"status": {"stateChangeRequests": []}})):
        with pytest.raises(ApiError, match="this namespace is not labelled"):
            site.kubernetes.request("PATCH", f"{path}/theirs{part}", patch, token)


@pytest.fixture(scope="module")
def mixed(kubernetes, site, tmp_path_factory):
    """A node with one GPU for containers, and one whose resource does not tell its model."""
    with Live(tmp_path_factory.mktemp("mixed")) as live:
        live.start("server", "server", "--port=0")
        live.client.apply([GRANT])
        with (
            Installation(kubernetes, live, "mix", passthrough_gpus={PGPU: "L40S"}) as pool,
            VirtController(kubernetes, pool.team) as controller,
        ):
            pool.add_node("both", gpus=1)
            kubevirt.offer(kubernetes, "both", {PGPU: 1})
            mixed = Site(pool, controller)
            until(lambda: [gpu.model for gpu in mixed.gpus("both")] == ["H100", "L40S-VFIO"])
            yield mixed


@pytest.mark.parametrize(("gpu", "cpu"), [(PGPU, 60), ("nvidia.com/gpu", 2)])
def test_a_service_in_containers_takes_the_cores_or_the_gpu_of_a_machine(mixed, gpu, cpu):
    mixed.create("lab", [gpu], cpu=cpu)
    mixed.reaches(lab="running")
    first = mixed.instance("lab")["metadata"]["uid"]

    chat = {"type": "service", "name": "chat", "run": "serve", "gpu": 1, "cpu": 8}
    mixed.live.client.apply([chat])
    until(lambda: [pod for pod in mixed.pool.made() if pod["status"]["phase"] == "Running"], 60)
    until(lambda: (mixed.instance("lab") or {}).get("status") == {"phase": "Scheduling"})
    mixed.live.client.cancel("chat")

    mixed.reaches(lab="running")
    assert mixed.instance("lab")["metadata"]["uid"] != first
    empty(mixed)
