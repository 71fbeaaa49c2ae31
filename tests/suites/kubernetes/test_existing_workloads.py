"""Deployments, StatefulSets and Jobs as teams have them, on a real kubelet with kube-proxy."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import psutil
import pytest

from harness.cluster_network import start_kube_proxy
from harness.installation import Installation, pod, seat_of
from harness.kubernetes import REAL_NODE, Kubernetes
from harness.live import Live, is_stopped, until
from harness.manifests import LWS, QUEUE, controller, model_server, service, settings
from tidelane.host.listening import free_port

SERVICE_ADDRESS = "10.88.0.250"
TRAINER = "while :; do echo step; sleep 0.1; done # trainer"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Kubernetes(thrifty=True) as kubernetes, Live(tmp_path_factory.mktemp("tide")) as live:
        kubernetes.start_controllers("statefulset", "endpointslice", "podgc")
        live.start("server", "server", f"--port={free_port()}")
        live.client.apply([{"type": "grant", "name": "serving", "to": ["*"], "online": True}])
        values = {"gpuDelivery": "kubelet"}
        with Installation(kubernetes, live, "tide", values=values) as installation:
            installation.add_real_node(gpus=2)
            start_kube_proxy(kubernetes)
            kubernetes.apply(service("vllm", SERVICE_ADDRESS), "-n", installation.team)
            installation.service_port = free_port()
            kubernetes.reach_node_at(installation.service_port, target=f"{SERVICE_ADDRESS}:80")
            yield installation


@pytest.fixture(autouse=True)
def _empty_afterwards(site):
    yield
    kubectl(site, "delete", "deployments,statefulsets,jobs,pods", "--all", "--wait=false")
    until(lambda: not (site.live.client.workloads() or site.kubernetes.pods(site.team)), 90)


def kubectl(site, *words):
    return site.kubernetes.run("kubectl", "-n", site.team, *words).stdout


def ask(site, path="/v1/completions", **body):
    """Through the Service. Returns the pod that answered, or else what went wrong."""
    connection = HTTPConnection("127.0.0.1", site.service_port, timeout=90)
    try:
        connection.request("POST", path, json.dumps(body))
        answer = connection.getresponse()
        return json.load(answer)["pod"] if answer.status == 200 else answer.status
    except (OSError, HTTPException) as error:
        return error
    finally:
        connection.close()


def await_service(site):
    until(lambda: isinstance(ask(site), str), 90)


@contextmanager
def steady_requests(site):
    answers, done = [], threading.Event()

    def keep_asking():
        give_up_s = time.monotonic() + 180
        while not done.wait(0.05) and time.monotonic() < give_up_s:
            answers.append(ask(site))

    (thread := threading.Thread(target=keep_asking)).start()
    try:
        yield answers
    finally:
        done.set()
        thread.join()


def processes_with(site, word):
    found = []
    for process in psutil.Process(site.kubernetes.processes["node"].pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [process.pid] if word in " ".join(process.cmdline()) else []
    return found


def files_in_servers(site, name):
    return [Path(f"/proc/{pid}/root/tmp/{name}") for pid in processes_with(site, "double for vLLM")]


def sleepers(site):
    return sum(map(os.path.exists, files_in_servers(site, "asleep")))


def stages(site):
    (workload,) = site.live.client.workloads()
    return {each.stage for each in site.live.client.describe(workload.id).allocations}


def container_of(manifest):
    status = manifest["status"]["containerStatuses"][0]
    return status["containerID"], status["restartCount"]


def test_a_running_deployment_is_labelled_and_lends_its_gpu_between_requests(site):
    site.kubernetes.apply(controller("Deployment", "vllm", model_server(), {}), "-n", site.team)
    await_service(site)
    (old,) = site.kubernetes.pods(site.team)

    with steady_requests(site) as answers:
        marks = {"labels": QUEUE, "annotations": settings(port=8000, gpu_memory="40GiB")}
        kubectl(site, "patch", "deployment/vllm", "-p", json.dumps({"metadata": marks}))
        until(lambda: site.pod(old["metadata"]["name"]) is None, 90)

    (new,) = site.kubernetes.pods(site.team)
    assert set(answers) == {old["metadata"]["name"], new["metadata"]["name"]}

    site.create("other", preemption="evict")
    site.running("other")
    site.create("trainer", run=TRAINER, gpu_memory="30GiB")
    before = site.running("trainer")
    assert seat_of(before) == seat_of(new)
    trainer = min(until(lambda: processes_with(site, "# trainer")))
    until(lambda: site.live.client.describe(f"{site.team}@tide/trainer").state == "running")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(ask, site, hold=True)
        try:
            until(lambda: is_stopped(trainer))
        finally:
            files_in_servers(site, "go")[0].touch()
        assert answer.result() == new["metadata"]["name"]

    steps = site.live.log(f"{site.team}@tide/trainer").count("step")
    until(lambda: site.live.log(f"{site.team}@tide/trainer").count("step") > steps + 5)
    assert container_of(site.pod("trainer")) == container_of(before)

    # Callers get through without the agent, and the next one pauses the trainer for them too.
    (go,) = files_in_servers(site, "go")
    go.unlink()
    site.live.kill(REAL_NODE)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(ask, site, hold=True)
        try:
            assert ask(site) == new["metadata"]["name"]
        finally:
            site.restart_agent(REAL_NODE)
        try:
            until(lambda: is_stopped(trainer))
        finally:
            go.touch()
        assert answer.result() == new["metadata"]["name"]
    until(lambda: not is_stopped(trainer))


def test_a_surplus_pod_sleeps_stays_ready_and_answers_after_a_wake(site):
    marks = settings(port=8000, offload="vllm", gpu_memory="2GiB", concurrency=1, idle_timeout="2s")
    manifest = controller("StatefulSet", "vllm", model_server(), annotations=marks, replicas=2)
    site.kubernetes.apply(manifest, "-n", site.team)
    kubectl(site, "rollout", "status", "statefulset/vllm", "--timeout=100s")
    until(lambda: sleepers(site) == 1, 60)
    site.create("trainer", run=TRAINER, preemption="evict")  # It shares with no awake replica.
    assert seat_of(site.running("trainer")) == seat_of(before := site.pod("vllm-1"))

    assert {ask(site) for _ in range(12)} == {"vllm-0"}
    assert ask(site, "/wake_up") == 404
    assert kubectl(site, "get", "statefulset/vllm", "-o=jsonpath={.status.readyReplicas}") == "2"

    with ThreadPoolExecutor() as pool:
        held = [pool.submit(ask, site, hold=True) for _ in range(2)]
        try:
            until(lambda: ask(site) == "vllm-1", 60)
        finally:
            for path in files_in_servers(site, "go"):
                path.touch()
        assert {answer.result() for answer in held} <= {"vllm-0", "vllm-1"}
    until(lambda: site.pod("trainer") is None, 60)
    assert container_of(site.pod("vllm-1")) == container_of(before)


def test_a_leader_and_its_worker_sleep_as_one_and_a_request_waits_for_them(site):
    marks = settings(port=8000, offload="vllm", gpu_memory="2GiB", min_awake=0, idle_timeout="1s")
    for name, app, each in (("llm-0", "vllm", model_server()), ("llm-0-1", "worker", pod(""))):
        labels = {**QUEUE, "app": app, LWS + "name": "llm", LWS + "group-index": "0"}
        annotations = {**marks, LWS + "size": "2"}
        each["metadata"] = {"name": name, "labels": labels, "annotations": annotations}
        each["spec"]["restartPolicy"] = "Always"
        site.kubernetes.request("POST", f"/api/v1/namespaces/{site.team}/pods", each)
    await_service(site)
    until(lambda: sleepers(site) == 1, 60)

    assert ask(site) == "llm-0"

    until(lambda: stages(site) == {"offloaded"} and sleepers(site) == 1, 60)
    psutil.Process(*processes_with(site, "double for vLLM")).kill()
    until(lambda: not site.kubernetes.pods(site.team), 60)


@pytest.mark.parametrize(("exit_code", "restart"), [(0, "Never"), (143, "OnFailure")])
def test_an_evicted_job_resumes_at_once_whatever_it_exits_with(site, exit_code, restart):
    run = f"trap 'exit {exit_code}' TERM; sleep 600 & wait"
    spec = {"restartPolicy": restart, "terminationGracePeriodSeconds": 20}
    manifest = controller("Job", "train", pod("", 2, run, spec=spec), backoffLimit=0)
    site.kubernetes.apply(manifest, "-n", site.team)

    def pod_of_job():
        pods = site.kubernetes.pods(site.team, "app=train")
        return next((p["metadata"] for p in pods if "deletionTimestamp" not in p["metadata"]), None)

    first = until(pod_of_job)["name"]
    site.running(first)
    site.create("urgent", gpus=2, run="true", priority=5)
    until(lambda: site.pod("urgent")["status"]["phase"] == "Succeeded", 60)

    second = until(pod_of_job)["name"]
    site.running(second)
    status = json.loads(kubectl(site, "get", "job/train", "-o=json"))["status"]
    assert second != first
    assert not status.keys() & {"succeeded", "failed", "conditions"}
