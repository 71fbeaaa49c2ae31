"""Queues, grants, policies and budgets by kubectl, with a server that has the chart's rights."""

import json

import pytest

from harness.installation import CHART
from harness.live import Live, until
from tidelane.host.listening import free_port
from tidelane.model.errors import Refused

GROUP = "/apis/tidelane.dev/v1alpha1"
JOB = {"type": "job", "name": "train", "run": "true", "gpu": 1}


@pytest.fixture(scope="module")
def live(kubernetes, tmp_path_factory):
    values = {
        "pool": {"name": "gitops"},
        "workNamespace": "gitops-work",
        "tls": {"enabled": False, "source": "secrets", "ca": "unused"},
        "server": {"replicas": 0, "storage": {"size": ""}},
        "gateway": {"replicas": 0},
        "webhook": {"replicas": 0},
    }
    release = ("gitops", CHART, "--namespace=gitops", "--create-namespace", "-f-")
    kubernetes.run("helm", "install", *release, input=json.dumps(values))
    kubernetes.run("kubectl", "wait", "--for=condition=Established", "crd", "--all")
    path = "/apis/apps/v1/namespaces/gitops/deployments/gitops-server"
    (container,) = kubernetes.request("GET", path)["spec"]["template"]["spec"]["containers"]
    env = {each["name"]: each["value"] for each in container["env"] if "CHART" in each["name"]}
    token = kubernetes.token("gitops", "gitops-server")
    env["KUBECONFIG"] = str(kubernetes.write_kubeconfig("gitops-server", token))
    with Live(tmp_path_factory.mktemp("gitops")) as live:
        live.start("server", "server", f"--port={free_port()}", env=env)
        yield live


def resource(kind, name, **spec):
    head = {"apiVersion": "tidelane.dev/v1alpha1", "kind": kind, "metadata": {"name": name}}
    return json.dumps({**head, "spec": spec})


def ready(kubernetes, path, status="True"):
    def judged():
        found = kubernetes.request("GET", f"{GROUP}/{path}")
        for condition in found.get("status", {}).get("conditions", ()):
            if condition["observedGeneration"] == found["metadata"]["generation"]:
                return condition["status"] == status and condition
        return None

    return until(judged)


def declared(live):
    return {f"{each['type']}/{each['name']}": each for each in live.client.specs()}


def test_resources_take_effect_in_any_order_and_show_their_status(kubernetes, live):
    manifests = "".join(
        [
            resource("Budget", "vision", queue="vision", gpu_hours=100),
            resource("Grant", "vision", to=["team@gitops"], queue="vision", online=True),
            resource("Policy", "named", validate="workload.name != 'x'", message="Name it well"),
            resource("Queue", "vision", parent="research", guarantee=2, limit=4),
            resource("Queue", "research", limit=8),
        ]
    )
    kubernetes.apply(manifests)

    for path in ("queues/vision", "budgets/vision", "grants/vision", "policies/named"):
        until(lambda path=path: not ready(kubernetes, path)["message"])
    assert declared(live)["grant/vision"]["online"]
    with pytest.raises(Refused, match="Name it well"):
        live.client.apply([{**JOB, "name": "x"}])
    live.client.apply([{**JOB, "queue": "vision"}])
    until(lambda: kubernetes.request("GET", f"{GROUP}/queues/vision")["status"]["waiting"])
    until(lambda: "state" in kubernetes.request("GET", f"{GROUP}/budgets/vision")["status"])
    rows = [
        line.split() for line in kubernetes.run("kubectl", "get", "tidelane").stdout.split("\n")
    ]
    assert ["queue.tidelane.dev/vision", "True", "0", "2", "4", "1"] in [row[:6] for row in rows]
    assert ["budget.tidelane.dev/vision", "True", "0", "100"] in [row[:4] for row in rows]

    def versions():
        return kubernetes.run("kubectl", "get", "tidelane", "-ojsonpath={..resourceVersion}").stdout

    before = versions().split()
    assert kubernetes.apply(manifests).stdout.count("unchanged") == 5
    kubernetes.apply(resource("Queue", "witness"))  # Its status shows that all were looked at.
    ready(kubernetes, "queues/witness")
    assert set(before) < set(versions().split())


def test_a_refused_change_is_explained_and_the_last_good_one_holds(kubernetes, live):
    kubernetes.apply(resource("Queue", "speech", limit=4))
    ready(kubernetes, "queues/speech")

    kubernetes.apply(resource("Queue", "speech", limt=8))

    assert 'Did you mean "limit"?' in ready(kubernetes, "queues/speech", "False")["message"]
    assert declared(live)["queue/speech"]["limit"] == 4


def test_kubernetes_owns_only_what_it_has_a_resource_for(kubernetes, live):
    grant = {"type": "grant", "to": ["ada"], "priority": 5}
    live.client.apply([{**grant, "name": "moved"}, {**grant, "name": "by-hand"}])
    kubernetes.apply(resource("Grant", "moved", to=["ada"], priority=5))
    kubernetes.apply(resource("Grant", "edited", to=["ada"], priority=5))
    ready(kubernetes, "grants/moved"), ready(kubernetes, "grants/edited")

    live.client.apply([{**grant, "name": "edited", "priority": 9}])
    until(lambda: declared(live)["grant/edited"]["priority"] == 5)
    pruned = live.cli("apply", "-f", "-", "--prune", input=json.dumps({**grant, "name": "by-hand"}))
    assert pruned.returncode == 0, pruned.stderr
    assert "edited" not in pruned.stdout

    live.kill("server")
    kubernetes.request("DELETE", f"{GROUP}/grants/moved")
    live.start("server")

    until(lambda: "grant/moved" not in declared(live))
    assert {"grant/by-hand", "grant/edited", "pool/gitops"} <= declared(live).keys()


def test_a_deleted_queue_stays_until_its_work_has_ended(kubernetes, live):
    kubernetes.apply(resource("Queue", "busy"))
    ready(kubernetes, "queues/busy")
    live.client.apply([{**JOB, "name": "last", "queue": "busy"}])

    kubernetes.request("DELETE", f"{GROUP}/queues/busy")

    until(lambda: "queue/busy outlasts its custom resource" in live.output("server"))
    live.client.cancel("last")
    until(lambda: "queue/busy" not in declared(live))


def test_a_server_does_not_start_with_a_pool_that_it_would_refuse(tmp_path):
    pool = {"type": "pool", "name": "p", "provider": "kubernetes", "nodez": 1}
    release = {"name": "r", "namespace": "n", "pool": pool, "custom_resources": False}

    done = Live(tmp_path).cli("server", "--port=0", env={"TIDELANE_CHART": json.dumps(release)})

    assert done.returncode == 2
    assert "pool.spec: nodez" in done.stderr
