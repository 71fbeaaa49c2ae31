"""Pods on a real kubelet and containerd, with two emulated GPUs."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from harness.cluster_network import SECOND_NODE, second_node, start_dns
from harness.forwarding import forwarding
from harness.installation import Installation, path_of, pod, seat_of
from harness.kubernetes import BUSYBOX, REAL_NODE
from harness.live import Live, is_gone, is_stopped, until
from harness.teams import User
from tidelane.host.listening import free_port

# Answers after it has been told to, so that a test can look at the trainer during a request.
REPLICA = """mkdir -p /tmp/www/cgi-bin; cd /tmp/www; echo ok > health
printf '#!/bin/sh\\nuntil rm /tmp/go 2>/dev/null; do sleep 0.05; done
echo; echo $CUDA_VISIBLE_DEVICES' > cgi-bin/ask
chmod +x cgi-bin/ask; exec httpd -f -p $PORT"""

RENDEZVOUS = """
import os, socket, time
master, rank = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), os.environ["NODE_RANK"]
peer = socket.create_server(("", master[1])).accept()[0] if rank == "0" else None
while peer is None:
    try:
        peer = socket.create_connection(master, 5)
    except OSError:
        time.sleep(0.2)
peer.send(rank.encode())
print(f"rank {rank} met rank {peer.recv(1).decode()} at {master[0]}")
"""


@pytest.fixture(scope="module")
def site(kubernetes, tmp_path_factory):
    kubernetes.ensure_started("controllers")
    with Live(tmp_path_factory.mktemp("real")) as live:
        live.start("server", "server", f"--port={free_port()}")
        live.start("gateway", "gateway", "--port=0")
        values = {"work": {"hostPaths": [str(live.folder)]}}
        with Installation(kubernetes, live, "real", values=values) as installation:
            installation.add_real_node(gpus=2)
            yield installation


@pytest.fixture(autouse=True)
def _empty_afterwards(site):
    yield
    for group, kind in (
        ("batch", "jobs"),
        ("apps", "deployments"),
        ("policy", "poddisruptionbudgets"),
    ):
        path = f"/apis/{group}/v1/namespaces/{site.team}/{kind}"
        site.kubernetes.request("DELETE", path, {"propagationPolicy": "Background"})
    for workload in site.live.client.workloads():
        site.live.client.cancel(workload.id)
    until(lambda: not site.live.client.workloads(), 60)


def process_with(site, word):
    """The first process of the container whose command holds the word."""
    node = psutil.Process(site.kubernetes.processes["node"].pid)

    def find():
        for process in node.children(recursive=True):
            with suppress(psutil.Error):
                if word in " ".join(process.cmdline()):
                    return process.pid
        return None

    return until(find)


def owner(kind, name, template, **spec):
    """A controller with the one label on itself, and none on its pods."""
    template["metadata"] = {"labels": {"app": name}}
    manifest = {
        "apiVersion": "batch/v1" if kind == "Job" else "apps/v1",
        "kind": kind,
        "metadata": {"name": name, "labels": {"tidelane.dev/queue": "default"}},
        "spec": {"template": template, **spec},
    }
    return json.dumps(manifest)


def job_status(site, name):
    path = f"/apis/batch/v1/namespaces/{site.team}/jobs/{name}"
    return site.kubernetes.request("GET", path)["status"]


def test_a_spec_runs_as_a_pod(site):
    live = site.live
    (live.folder / "input").write_text("from the node\n")
    assert live.cli("secret", "set", "key", input="s3cr3t").returncode == 0
    script = (
        'cat /data/input; echo "$GREETING $$ ${#KEY} $CUDA_VISIBLE_DEVICES"; df -m /dev/shm; exit 7'
    )

    live.client.submit(
        {
            "name": "First.Job",
            "image": BUSYBOX,
            "run": script,
            "gpu": 2,
            "env": {"GREETING": "$(HOME)"},
            "secrets": {"KEY": "key"},
            "volumes": [f"{live.folder}:/data:ro"],
            "shared_memory": "96MiB",
        }
    )

    assert "s3cr3t" not in json.dumps(until(site.made))
    assert live.reaches("First.Job", "failed", 60).exit_code == 7
    lines = live.log("First.Job").splitlines()
    assert lines[:2] == ["from the node", "$(HOME) 1 6 0,1"]
    assert lines[3].split()[1] == "96"
    until(lambda: not site.made())


def test_a_missing_image_is_a_failed_launch_with_the_kubelets_words(site):
    site.live.client.submit({"name": "lost", "image": "localhost/absent:1", "gpu": 1})

    until(lambda: "localhost/absent:1" in site.live.client.describe("lost").reason, 60)


def test_a_request_pauses_the_trainer_and_the_same_container_goes_on(site):
    live, kubernetes = site.live, site.kubernetes
    site.create("other", gpus=1, preemption="evict")
    site.create(
        "trainer", run="while :; do echo step; sleep 0.1; done # trainer", gpu_memory="30GiB"
    )
    before = site.running("trainer")
    url = (
        live.serve(run=REPLICA, image=BUSYBOX, gpu=1, gpu_memory="40GiB", grace="1s")
        + "/cgi-bin/ask"
    )
    trainer, replica = process_with(site, "# trainer"), process_with(site, "httpd")

    def ask_and_see_it_paused():
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(live.http, url)
            until(lambda: is_stopped(trainer))
            Path(f"/proc/{replica}/root/tmp/go").touch()
            assert answer.result() == (200, f"{seat_of(before)[1]}\n".encode())
        until(lambda: not is_stopped(trainer))

    ask_and_see_it_paused()
    kubernetes.processes["apiserver"].send_signal(signal.SIGSTOP)
    try:
        ask_and_see_it_paused()
    finally:
        kubernetes.processes["apiserver"].send_signal(signal.SIGCONT)

    steps = live.log(f"{site.team}@real/trainer").count("step")
    until(lambda: live.log(f"{site.team}@real/trainer").count("step") > steps)
    after = site.pod("trainer")["status"]["containerStatuses"][0]
    assert after["containerID"] == before["status"]["containerStatuses"][0]["containerID"]
    assert after["restartCount"] == 0


def test_a_dead_agent_leaves_nothing_paused_and_the_next_adopts_the_pod(site):
    live = site.live
    live.start("guard", "kubernetes", "guard", env={"TIDELANE_HOME": str(site.home_of(REAL_NODE))})
    run = "echo begun; trap 'echo done; exit 3' USR1; while :; do sleep 0.1; done # adopted"
    live.client.submit({"name": "adopted", "run": run, "gpu": 1})
    live.reaches("adopted", "running", 60)
    job = process_with(site, "# adopted")
    live.client.pause("adopted")
    until(lambda: is_stopped(job))

    live.kill(REAL_NODE)

    until(lambda: not is_stopped(job))
    live.client.resume("adopted")
    site.restart_agent(REAL_NODE)
    psutil.Process(job).send_signal(signal.SIGUSR1)
    assert live.reaches("adopted", "failed").exit_code == 3
    assert live.log("adopted") == "begun\ndone\n"


def test_a_labelled_job_and_deployment_run_unchanged(site):
    kubernetes = site.kubernetes
    server = pod("", run="exec httpd -f -p 8000", spec={"restartPolicy": "Always"})
    server["spec"]["containers"][0]["livenessProbe"] = {"tcpSocket": {"port": 8000}}
    selector = {"matchLabels": {"app": "web"}}

    kubernetes.apply(owner("Deployment", "web", server, selector=selector), "-n", site.team)
    kubernetes.apply(
        owner("Job", "sum", pod("", run="echo gpu $CUDA_VISIBLE_DEVICES")), "-n", site.team
    )

    rollout = ("rollout", "status", "deployment/web", "--timeout=60s", "-n", site.team)
    done = kubernetes.run("kubectl", *rollout, check=False)
    assert not done.returncode, kubernetes.run("kubectl", "events", "-n", site.team).stdout
    until(lambda: job_status(site, "sum").get("succeeded"), 60)
    (web,), (summing,) = (kubernetes.pods(site.team, f"app={name}") for name in ("web", "sum"))
    assert kubernetes.request("GET", f"{path_of(summing)}/log") == f"gpu {seat_of(summing)[1]}\n"
    assert "livenessProbe" in web["spec"]["containers"][0]
    site.live.reaches(f"{site.team}@real/{summing['metadata']['name']}", "succeeded")


def test_eviction_waits_for_the_disruption_budget_and_costs_the_job_no_retry(site):
    kubernetes = site.kubernetes
    budgets = f"/apis/policy/v1/namespaces/{site.team}/poddisruptionbudgets"
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"app": "low"}}}
    kubernetes.request("POST", budgets, {"metadata": {"name": "low"}, "spec": budget})
    kubernetes.apply(owner("Job", "low", pod("", gpus=2), backoffLimit=0), "-n", site.team)
    name = until(lambda: kubernetes.pods(site.team, "app=low"))[0]["metadata"]["name"]
    site.running(name)

    site.create("high", gpus=2, run="true", priority=9)

    until(lambda: "disruption budget" in site.live.output("server"))
    assert "deletionTimestamp" not in site.pod(name)["metadata"]
    assert site.pod("high")["spec"]["schedulingGates"]
    kubernetes.request("DELETE", f"{budgets}/low")
    until(lambda: site.pod("high")["status"]["phase"] == "Succeeded", 60)
    # Its finalizer keeps the pod until the Job has counted it, or has decided not to.
    until(lambda: site.pod(name) is None, 60)
    status = job_status(site, "low")
    assert not status.get("failed")
    assert not status["uncountedTerminatedPods"]
    assert not status.get("conditions")


def test_a_gang_of_pods_starts_whole_or_not_at_all(site):
    site.create("blocker", preemption="evict")
    site.running("blocker")
    site.create("pair-0", gang="pair", gang_size=2)
    until(lambda: "its gang pair has 1 of 2 pods" in site.events("pair-0"))
    site.create("pair-1", gang="pair", gang_size=2)
    until(lambda: "GPU" in site.events("pair-1"))
    assert [seat_of(site.pod(name)) for name in ("pair-0", "pair-1")] == [None, None]

    site.kubernetes.request("DELETE", path_of(site.pod("blocker")))

    seats = [seat_of(site.running(name)) for name in ("pair-0", "pair-1")]
    assert seats == [(REAL_NODE, "0"), (REAL_NODE, "1")]
    site.kubernetes.request("DELETE", path_of(site.pod("pair-0")))
    until(lambda: site.pod("pair-1") is None, 60)


def test_the_gpus_of_a_force_deleted_pod_wait_for_its_processes(site):
    site.create("stubborn", gpus=2, run="trap '' TERM; while :; do sleep 0.1; done # stubborn")
    site.running("stubborn")
    stubborn = process_with(site, "# stubborn")
    site.create("next", gpus=2)

    site.remove(site.pod("stubborn"))

    until(lambda: not site.pod("next")["spec"].get("schedulingGates"), 60)
    assert is_gone(stubborn)


def test_exec_cp_and_port_forward_reach_into_a_pod_for_its_owner(site, tmp_path):
    live, data = site.live, os.urandom(1 << 20)
    serve = "echo ready; exec httpd -f -p 127.0.0.1:8080"
    job = live.client.submit(
        {"name": "dev", "image": BUSYBOX, "run": serve, "gpu": 1, "workdir": "/work"}
    )
    live.reaches("dev", "running", 60)
    (tmp_path / "sent").write_bytes(data)
    line = 'echo "$TIDELANE_JOB"; wc -c; echo oops >&2; exit 7'

    done = live.cli("exec", "dev", "--", "sh", "-c", line, input="x" * 300_000)
    terminal = live.cli("exec", "--tty", "dev", "--", "tty", input="")
    other = live.cli("exec", job.id, "--", "true", input="", env=User(live, "bob").env)
    assert live.cli("cp", tmp_path / "sent", "dev:").stderr == ""
    assert live.cli("cp", "dev:sent", tmp_path / "back").stderr == ""
    with forwarding(live, "dev", 8080) as (connection, _):
        connection.sendall(b"GET /sent HTTP/1.0\r\n\r\n")
        page = connection.makefile("rb").read()

    assert (done.returncode, done.stdout, done.stderr) == (7, f"{job.id}\n300000\n", "oops\n")
    assert "/dev/pts/" in terminal.stdout
    assert "belongs to" in other.stderr
    assert (tmp_path / "back").read_bytes() == page[-len(data) :] == data


def test_a_pod_with_outputs_fails_before_it_makes_any(site):
    site.live.client.submit({"name": "kept", "image": BUSYBOX, "run": "true", "outputs": ["x"]})

    assert "a pod cannot keep outputs" in site.live.reaches("kept", "failed", 60).reason


def test_a_gang_on_two_nodes_meets_through_cluster_dns(site):
    start_dns(site.kubernetes)
    with second_node(site, gpus=2):
        run = ["python", "-c", RENDEZVOUS]
        site.live.client.submit(
            {"name": "pair", "image": BUSYBOX, "run": run, "gpu": 1, "nodes": 2}
        )

        nodes = {REAL_NODE, SECOND_NODE}
        until(lambda: {each["spec"].get("nodeName") for each in site.made()} == nodes, 90)
        site.live.reaches("pair", "succeeded", 90)

        assert "rank 0 met rank 1" in (log := site.live.log("pair"))
        assert f".gang.{site.work}.svc" in log
