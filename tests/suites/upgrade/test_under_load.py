"""A released cluster, busy with every kind of work, is upgraded one daemon at a time."""

import json
import os
import signal
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import psutil
import pytest

from harness.live import Live, is_gone, is_stopped, until

GPUS = {"a": 4, "b": 4, "c": 3}
# It notes each start, and succeeds on SIGUSR1.
JOB = """trap 'kill $!; exit 0' USR1; sleep 600 &
echo "$TIDELANE_JOB_NAME $$" >> starts; echo "output of $$"; wait"""
BUDGET = {"type": "budget", "name": "thrift", "queue": "thrifty", "action": "hold"}
# What an upgrade must leave as it is. Reasons are for people, and their words may change.
LASTING = ("name", "owner", "type", "queue", "state", "gpus", "exit_code", "priority", "restarts")
LASTING += ("submitted_at", "started_at", "finished_at", "array", "url", "ready")


class Cluster(Live):
    """Each daemon has an installation of its own, and an upgrade replaces its files in place."""

    def install(self, name, version, *arguments, wait=True):
        installation = self.folder / f"{name}.installed"
        installation.unlink(missing_ok=True)
        installation.symlink_to(version)
        self.start(name, *arguments, env={"PYTHONPATH": str(installation)}, wait=wait)

    def bring_up(self, server, others, gpus):
        self.install("server", server, "server", "--port=0")
        for node, count in gpus.items():
            flags = f"--name={node}", f"--label=host={node}", f"--emulate-gpus=H100:{count}"
            self.install(node, others, "agent", *flags, wait=False)
        self.install("gateway", others, "gateway", "--port=0")
        until(lambda: len(self.client.nodes()) == len(gpus))

    def upgrade(self, name, version, *arguments):
        self.signal(name, signal.SIGTERM)
        self.processes[name].wait(30)
        self.kill(name)
        self.install(name, version, *arguments)

    def close(self):
        """Work outlives its agent, and `Live` knows only today's way to find it."""
        for name in list(self.processes):
            self.kill(name)
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("PYTHONPATH", "").startswith(f"{self.folder}/"):
                    process.kill()

    def get(self, path):
        status, body = self.http(f"{self.access['url']}/api/v1/{path}")
        assert status == 200, body
        return json.loads(body)

    def job(self, name, on=None, **fields):
        place = {"gpu": 1, "selector": {"host": on}} if on else {}
        return self.submit(name, JOB, **{"priority": 5, "grace": "1s", **place, **fields})

    def starts(self):
        """The name and process id of every process that a job has had, in order."""
        (file := self.folder / "starts").touch()
        return [(name, int(pid)) for name, pid in map(str.split, file.read_text().splitlines())]

    def pids(self, prefix):
        return [p for name, p in self.starts() if name.startswith(prefix) and not is_gone(p)]

    def runs(self, name, processes=1):
        until(lambda: len(self.pids(name)) == processes)
        self.reaches(name, "running")
        return self.pids(name)

    def finish(self, name):
        for pid in self.pids(name):
            os.kill(pid, signal.SIGUSR1)
        assert self.reaches(name, "succeeded").exit_code == 0

    def waits(self, *names):
        return all(self.client.describe(name).state == "pending" for name in names)

    def answering_pid(self, url):
        status, body = self.http(url)
        assert status == 200, body
        return json.loads(body)["pid"]

    def contents(self):
        workloads = {w["id"]: pick(w, *LASTING) for w in self.get("workloads?finished=true")}
        del workloads[self.client.describe("sharer").id]["state"]  # Each request pauses it.
        return {
            "workloads": workloads,
            "nodes": {node["name"]: pick(node, "state", "labels") for node in self.get("nodes")},
            "queues": {
                queue["name"]: pick(queue, "parent", "guarantee", "limit", "used", "weight")
                for queue in self.get("queues")
            },
            "budgets": [pick(budget, "name", "state", "limit") for budget in self.get("budgets")],
            "specs": {(spec["type"], spec["name"]): spec for spec in self.get("specs")},
            "processes": [(name, pid, is_gone(pid)) for name, pid in self.starts()],
            "paused": is_stopped(*self.pids("resting")),
        }

    def history(self, name):
        events = self.get(f"workloads/{name}")["events"]
        return [pick(event, "time", "event", "gpus") for event in events], self.log(name)


def pick(record, *keys):
    return {key: record[key] for key in keys}


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


@contextmanager
def requests_to(cluster, url):
    """Calls the service throughout the block. One and the same replica must answer them all."""
    answers, done = [], threading.Event()

    def call():
        while not done.wait(0.05):
            try:
                answers.append(cluster.answering_pid(url))
            except (AssertionError, OSError) as error:
                answers.append(repr(error))

    caller = threading.Thread(target=call)
    caller.start()
    try:
        yield
    finally:
        done.set()
        caller.join()
    assert set(answers) == {cluster.answering_pid(url)}


def fill_with_work(cluster):
    """Leaves a and b full and c drained, and returns the URL of the service."""
    cluster.client.apply(
        [
            {"type": "queue", "name": "lab", "guarantee": {"H100": 3}, "limit": 8},
            {"type": "queue", "name": "vision", "parent": "lab", "guarantee": 2, "weight": 2},
            {"type": "queue", "name": "capped", "parent": "lab", "guarantee": 1, "limit": 1},
            {"type": "queue", "name": "thrifty"},
        ]
    )
    cluster.client.drain("c")
    cluster.job("early")
    cluster.job("gang", gpu=1, nodes=2, queue="vision")
    cluster.job("steady", on="a", queue="capped")
    cluster.job("resting", on="a")
    cluster.job("evictable", on="a", priority=0, preemption="evict")
    cluster.job("spender", on="b", queue="thrifty")
    cluster.job("blocker", on="b")
    cluster.job("sweep", array=4, array_parallel=2)
    url = cluster.serve(gpu=1, gpu_memory="30GiB", selector={"host": "b"})
    for name in ("early", "steady", "resting", "evictable", "spender", "blocker"):
        cluster.runs(name)
    cluster.runs("gang", 2)
    cluster.job("sharer", on="b", gpu_memory="30GiB")
    cluster.runs("sharer")
    until(lambda: len(cluster.pids("sweep")) == 2)
    cluster.finish("early")
    cluster.client.pause("resting")
    until(lambda: is_stopped(*cluster.pids("resting")))
    cluster.reaches("resting", "paused")
    cluster.client.apply([BUDGET | {"gpu_hours": 0.0001}])
    until(lambda: [b for b in cluster.get("budgets") if b["spent"] >= b["limit"]])

    for name, priority in (("third", 2), ("first", 4), ("fourth", 2), ("second", 3)):
        cluster.job(name, on="b", priority=priority)
    cluster.job("after-gang", after=["gang"])
    cluster.job("after-sweep", after=["sweep"])
    cluster.job("needs-c", on="c")
    cluster.job("over-limit", on="c", queue="capped")
    cluster.job("over-budget", on="c", queue="thrifty")
    return url


def check_preemption(cluster, name, url):
    """A request pauses the job on its replica's GPU, an urgent job evicts one, and both go on."""
    [sharer], [evicted] = cluster.pids("sharer"), cluster.pids("evictable")
    assert json.loads(cluster.http(f"{url}/?look={sharer}")[1])["states"] == ["T"]
    until(lambda: not is_stopped(sharer))

    cluster.job(name, on="a", priority=9)
    cluster.runs(name)
    assert is_gone(evicted)
    assert cluster.waits("evictable")
    cluster.finish(name)
    cluster.runs("evictable")


@contextmanager
def nothing_changes(cluster):
    names = ("early", "gang", "steady", "resting")
    before, histories = cluster.contents(), [cluster.history(name) for name in names]
    yield
    for node in ("a", "b"):  # Once a node has run a job, all that its agent found has been heard.
        probe = cluster.submit(f"probe-{node}", "true", selector={"host": node})
        cluster.reaches(probe.id, "succeeded")
    until(lambda: cluster.get("nodes")[-1]["state"] == before["nodes"]["c"]["state"])
    until(lambda: cluster.get("budgets") and cluster.client.describe("echo").ready)
    until(lambda: cluster.client.describe("echo").url)
    after = cluster.contents()
    for kind in ("workloads", "specs"):
        now = after.pop(kind)
        for key, record in before.pop(kind).items():  # A spec may gain fields.
            assert pick(now[key], *record) == record, record["name"]
    assert after == before
    assert [cluster.history(name) for name in names] == histories


def check_released_commands(cluster, release):
    def run(*arguments, code=0, input=None):
        done = cluster.cli(*arguments, env={"PYTHONPATH": str(release)}, input=input)
        assert done.returncode == code, done.stderr
        return done.stdout

    assert "hello" in run("run", "--", "sh", "-c", "echo hello; exit 3", code=3)
    assert {"gang", "echo"} <= {each["name"] for each in json.loads(run("ps", "--json"))}
    assert "gang" in run("describe", "gang")
    assert json.loads(run("why", "over-budget", "--json"))["state"] == "pending"
    assert len(json.loads(run("nodes", "--json"))) == len(GPUS)
    assert "vision" in run("queues")
    applied = json.loads(run("apply", "-f", "-", "--json", input=run("get", "queue")))
    assert {each["action"] for each in applied} == {"unchanged"}


def check_waiting_work_runs(cluster):
    running = "blocker"
    for name in ("first", "second", "third", "fourth"):
        assert cluster.waits(name)
        cluster.finish(running)
        cluster.runs(running := name)

    for left in (4, 3, 2, 1):
        until(lambda left=left: len(cluster.pids("sweep")) == min(left, 2))
        assert cluster.waits("after-sweep")
        os.kill(pid := cluster.pids("sweep")[0], signal.SIGUSR1)
        until(lambda pid=pid: is_gone(pid))
    cluster.runs("after-sweep")
    assert sum(name.startswith("sweep") for name, _ in cluster.starts()) == 4

    assert cluster.waits("after-gang")
    cluster.finish("gang")
    cluster.runs("after-gang")

    [resting] = cluster.pids("resting")
    cluster.client.resume("resting")
    until(lambda: not is_stopped(resting))
    cluster.finish("resting")


def check_restrictions_lift(cluster):
    assert cluster.waits("needs-c")
    cluster.client.undrain("c")
    cluster.runs("needs-c")

    assert cluster.waits("over-limit", "over-budget")
    cluster.finish("steady")
    cluster.runs("over-limit")

    assert cluster.waits("over-budget")
    cluster.client.apply([BUDGET | {"gpu_hours": 1000}])
    cluster.runs("over-budget")


def test_work_goes_on_through_an_upgrade(cluster, release, today):
    cluster.bring_up(release, release, GPUS)
    url = fill_with_work(cluster)
    replica = cluster.answering_pid(url)

    with requests_to(cluster, url), nothing_changes(cluster):
        port = urlsplit(cluster.access["url"]).port
        cluster.upgrade("server", today, "server", f"--port={port}")
    check_preemption(cluster, "urgent-with-old-agent", url)
    check_released_commands(cluster, release)

    with nothing_changes(cluster):
        cluster.upgrade("gateway", today, "gateway", f"--port={urlsplit(url).port}")
        until(lambda: cluster.http(url)[0] == 200)
        with requests_to(cluster, url):
            cluster.upgrade("a", today)
            cluster.upgrade("c", today)
        cluster.upgrade("b", today)  # Requests reach the replica through this agent.
    until(lambda: cluster.http(url)[0] == 200)

    with requests_to(cluster, url):
        check_preemption(cluster, "urgent-with-new-agent", url)
        check_waiting_work_runs(cluster)
        check_restrictions_lift(cluster)
    assert cluster.answering_pid(url) == replica
    assert {each.name for each in cluster.client.workloads() if each.restarts} <= {"evictable"}

    for workload in cluster.client.workloads():
        cluster.client.cancel(workload.id)
    until(lambda: not cluster.client.workloads())
    assert all(map(is_gone, [replica, *(pid for _, pid in cluster.starts())]))


def test_a_new_agent_and_gateway_work_with_a_released_server(cluster, release, today):
    cluster.bring_up(release, today, {"a": 2})
    url = cluster.serve(gpu=1, gpu_memory="30GiB")
    cluster.job("evictable", on="a", priority=0, preemption="evict")
    cluster.runs("evictable")
    cluster.job("sharer", on="a", gpu_memory="30GiB")
    cluster.runs("sharer")

    with requests_to(cluster, url):
        check_preemption(cluster, "urgent", url)
