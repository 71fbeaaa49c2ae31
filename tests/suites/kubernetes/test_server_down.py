"""An inference pod is replaced on the real node while no server runs."""

import pytest

from harness.installation import Installation, path_of, pod, seat_of
from harness.kubernetes import Kubernetes
from harness.kubernetes_calls import ApiError
from harness.live import Live, until
from harness.manifests import controller
from tidelane.host.listening import free_port


@pytest.fixture
def site(tmp_path):
    with Kubernetes(thrifty=True) as kubernetes, Live(tmp_path) as live:
        kubernetes.start_controllers()
        live.start("server", "server", f"--port={free_port()}")
        with Installation(kubernetes, live, "down", values={"gpuDelivery": "kubelet"}) as site:
            site.add_real_node(2)
            yield site


@pytest.mark.timeout(400)
def test_one_command_starts_a_replacement_on_its_predecessors_gpu_and_deletes_nothing(site):
    kubernetes = site.kubernetes

    def deploy(replicas):
        kubernetes.apply(
            controller("Deployment", "chat", pod(""), replicas=replicas), "-n", site.team
        )

    def running():
        return [p for p in kubernetes.pods(site.team) if p["status"]["phase"] == "Running"]

    def ungate():
        words = ("kubernetes", "ungate", "--pool=down", f"--namespace={site.work}")
        return site.live.cli(*words, env={"KUBECONFIG": str(kubernetes.kubeconfig)})

    deploy(2)
    lost, kept = until(lambda: len(pods := running()) == 2 and pods, 120)
    until(lambda: all(uid_of(each) in str(site.holders()) for each in (lost, kept)))
    site.live.kill("server")
    kubernetes.request("DELETE", path_of(lost))
    deploy(3)
    until(lambda: uid_of(lost) not in map(uid_of, kubernetes.pods(site.team)))
    until(lambda: len(kubernetes.pods(site.team)) == 3)
    before = set(map(uid_of, kubernetes.pods()))

    kubernetes.run("kubectl", "create", "serviceaccount", "member", "-n", site.team)
    member = f"--serviceaccount={site.team}:member"
    kubernetes.run("kubectl", "create", "clusterrole", "all", "--verb=*", "--resource=pods")
    kubernetes.run("kubectl", "create", "clusterrolebinding", "all", "--clusterrole=all", member)
    gated = next(p for p in kubernetes.pods(site.team) if p["spec"].get("schedulingGates"))
    marks = {"labels": {"tidelane.dev/allocation": "ungated"}}
    lifted = {"metadata": marks, "spec": {"schedulingGates": None}}
    with pytest.raises(ApiError, match="not yours to set"):
        kubernetes.request("PATCH", path_of(gated), lifted, kubernetes.token(site.team, "member"))

    done = ungate()

    assert done.stdout.count("starts on") == done.stdout.count("has left its GPUs") == 1, done
    assert done.returncode == 1
    assert "starts on" not in ungate().stdout
    (new,) = until(lambda: [p for p in running() if uid_of(p) != uid_of(kept)], 60)
    assert seat_of(new) == seat_of(lost) != seat_of(kept)
    assert set(map(uid_of, kubernetes.pods())) == before

    site.live.start("server")

    until(lambda: uid_of(new) not in (uids := list(map(uid_of, running()))) and len(uids) == 2, 120)
    assert uid_of(kept) in map(uid_of, running())
    assert {seat_of(each) for each in running()} == {seat_of(lost), seat_of(kept)}


def uid_of(pod):
    return pod["metadata"]["uid"]
