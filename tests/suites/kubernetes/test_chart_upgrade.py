"""The released chart and image become today's, with two servers, under a trainer and a service."""

import pytest

from harness.chart_pods import CHAT, RELEASE, TRAINER_NAME, ChartPods, is_ready
from harness.installation import path_of, pod
from harness.kubernetes import BRIDGE, Kubernetes
from harness.live import is_stopped
from harness.postgres import Postgres

RELEASED_IMAGE = "localhost/released:test"


@pytest.fixture
def chart():
    with Kubernetes(service_accounts=True, thrifty=True) as cluster, ChartPods(cluster) as chart:
        yield chart


@pytest.fixture
def postgres():
    with Postgres() as postgres:
        yield postgres


def add_database(kubernetes, postgres):
    kubernetes.let_node_reach(postgres.port)
    for_pods = (f"TCP-LISTEN:5432,bind={BRIDGE},fork", f"TCP:127.0.0.1:{postgres.port}")
    kubernetes.start("postgres", *kubernetes.on_node, "socat", *for_pods)
    url = postgres.fresh_database().replace(f"127.0.0.1:{postgres.port}", BRIDGE)
    settings = {"TIDELANE_DATABASE": url, "TIDELANE_SECRET_KEY": "5" * 64}
    secret = {"metadata": {"name": "database"}, "stringData": settings}
    kubernetes.request("POST", "/api/v1/namespaces/tidelane/secrets", secret)


def containers(kubernetes):
    """Those of users' work, and of holders."""
    pods = kubernetes.pods("team") + kubernetes.pods("tidelane-work")
    return {c.get("containerID") for each in pods for c in each["status"]["containerStatuses"]}


@pytest.mark.timeout(900)
def test_work_runs_on_through_an_upgrade_and_the_loss_of_the_leader(postgres, chart, monkeypatch):
    kubernetes, released = chart.kubernetes, chart.unpack_release(RELEASE)
    chart.start_cluster(gpus=2)
    add_database(kubernetes, postgres)
    chart.helm("install", chart=released, image=RELEASED_IMAGE, server={"envSecret": "database"})
    chart.await_rollout(RELEASED_IMAGE)
    client = chart.log_in(monkeypatch)
    client.apply([CHAT])
    chart.until(chart.chat_answers)
    pid = chart.start_trainer()
    before, authority = containers(kubernetes), chart.authority

    several = {"envSecret": "database", "replicas": 2}
    with pytest.raises(AssertionError, match="Upgrade with one, and then add more"):
        chart.helm("upgrade", server=several)
    chart.helm("upgrade", server={"envSecret": "database"})
    chart.await_rollout()

    chart.until(chart.chat_answers)
    assert "--tls" in str(chart.pods("agent")[0]["spec"])
    assert "SYS_ADMIN" not in str(chart.pods("agent")[0]["spec"])
    chart.until(lambda: client.pause(TRAINER_NAME))
    chart.until(lambda: is_stopped(pid))

    # The next upgrade also stops rendering the Secrets of the released chart.
    programs = [path_of(p) for part in ("gateway", "webhook", "agent") for p in chart.pods(part)]
    chart.helm("upgrade", server=several)

    def are_two_new_servers():
        pods = chart.pods("server")
        ready = [is_ready(each) for each in pods] == [True, True]
        return ready and all("topologySpreadConstraints" in each["spec"] for each in pods)

    chart.until(are_two_new_servers)
    (leader,) = chart.until(lambda: kubernetes.pods("tidelane", "tidelane.dev/leader"))
    kubernetes.request("DELETE", path_of(leader))
    chart.until(lambda: path_of(leader) not in map(path_of, chart.pods("server")))

    chart.until(lambda: client.resume(TRAINER_NAME))
    chart.until(lambda: not is_stopped(pid))
    assert len(kubernetes.pods("tidelane", "tidelane.dev/leader")) == 1
    assert chart.authority == authority
    kubernetes.request("GET", "/api/v1/namespaces/tidelane/secrets/tidelane-authority")
    made = kubernetes.request("POST", "/api/v1/namespaces/team/pods?dryRun=All", pod("next"))
    assert made["spec"]["schedulingGates"]
    assert chart.chat_answers()
    assert set(programs) <= set(map(path_of, kubernetes.pods("tidelane")))
    assert containers(kubernetes) == before
