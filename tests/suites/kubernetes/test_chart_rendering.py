"""The chart as Argo CD uses it: rendered with no cluster to look at, and applied repeatedly."""

import base64
import json

import pytest
from ruamel.yaml import YAML

from harness.chart_pods import RELEASE, unpack_chart
from harness.installation import CHART
from harness.live import Live
from tidelane.host.certificates import is_issued

SEVERAL = "server.replicas=3,server.envSecret=database"


@pytest.fixture
def render(kubernetes):
    def render(options, *more):
        done = kubernetes.run("helm", "template", *more, CHART, f"--set={options}", check=False)
        return done.stdout or done.stderr

    return render


def objects(text):
    return [each for each in YAML(typ="safe").load_all(text) if each]


@pytest.mark.parametrize("source", ["job", "cert-manager", "secrets"])
def test_it_renders_the_same_twice_and_holds_no_secret(render, source):
    options = f"tls.source={source},tls.ca=PEM,{SEVERAL}"

    first = render(options)

    assert "kind: PodDisruptionBudget" in first
    assert "kind: Secret" not in first
    assert first == render(options)


@pytest.mark.parametrize("how", ["--server-side=false", "--server-side"])
def test_applying_it_again_changes_nothing(kubernetes, render, tmp_path, how):
    name = "client-side" if "false" in how else "server-side"
    options = f"pool.name={name},workNamespace={name}-work,customResources=false,"
    options += "server.replicas=0,gateway.replicas=0,webhook.replicas=0"
    manifests = render(options, name, f"--namespace={name}", "--no-hooks")
    # The Job's command is run here, since no node would run its pod.
    (job,) = (each for each in objects(manifests) if each["kind"] == "Job")
    manifests = "".join(json.dumps(each) for each in objects(manifests) if each != job)
    kubernetes.add_namespace(name)

    def sync(*more):
        kubernetes.apply(manifests, how)
        token = kubernetes.token(name, f"{name}-certificates")
        env = {"KUBECONFIG": str(kubernetes.write_kubeconfig(name, token))}
        command = job["spec"]["template"]["spec"]["containers"][0]["command"][1:]
        done = Live(tmp_path).cli(*command, *more, env=env)
        assert done.returncode == 0, done.stderr
        live = kubernetes.run("kubectl", "get", "-f-", "-ojson", input=manifests).stdout
        secrets = kubernetes.request("GET", f"/api/v1/namespaces/{name}/secrets")["items"]
        return done.stdout, {
            (each.get("kind"), each["metadata"]["name"]): {
                key: value for key, value in each.items() if key not in ("status", "metadata")
            }
            for each in json.loads(live)["items"] + secrets
        }

    _, first = sync()

    trusted = first[None, f"{name}-webhook"]["data"]["ca.crt"]
    webhooks = first["MutatingWebhookConfiguration", name]["webhooks"]
    assert {each["clientConfig"]["caBundle"] for each in webhooks} == {trusted}
    assert sync() == ("", first)

    said, renamed = sync("--server-host=tidelane.example")

    assert said == f"Wrote secrets/{name}-server-certificate\n"
    own, authority = (
        base64.b64decode(renamed[None, f"{name}-{part}"]["data"]["tls.crt"])
        for part in ("server-certificate", "authority")
    )
    command = job["spec"]["template"]["spec"]["containers"][0]["command"]
    hosts = [word.partition("=")[2] for word in command if word.startswith("--server-host")]
    assert is_issued(own, [*hosts, "tidelane.example"], authority)


@pytest.mark.parametrize("issuer", ["", ",tls.issuerRef.name=corporate"])
def test_cert_manager_is_asked_for_every_secret_that_a_pod_mounts(render, issuer):
    made = objects(render(f"tls.source=cert-manager{issuer}"))

    asked = {e["spec"]["secretName"]: e["spec"] for e in made if e["kind"] == "Certificate"}
    pods = [each["spec"]["template"]["spec"] for each in made if each["kind"] == "Deployment"]
    volumes = [volume for each in pods for volume in each["volumes"]]
    sources = volumes + [s for v in volumes for s in v.get("projected", {}).get("sources", ())]
    mounted = {
        s["secret"].get("secretName") or s["secret"]["name"] for s in sources if "secret" in s
    }
    assert mounted == asked.keys() - {"release-name-authority"}
    assert "127.0.0.1" in asked["release-name-server-certificate"]["ipAddresses"]
    issuers = {each["metadata"]["name"] for each in made if each["kind"] == "Issuer"}
    assert {spec["issuerRef"]["name"] for spec in asked.values()} == (issuers or {"corporate"})
    (webhooks,) = (each for each in made if each["kind"] == "MutatingWebhookConfiguration")
    injected = {"cert-manager.io/inject-ca-from": "default/release-name-webhook"}
    assert webhooks["metadata"]["annotations"] == injected


def test_an_upgrade_adds_no_capability_and_no_gang_until_it_is_asked_to(kubernetes, tmp_path):
    released = unpack_chart(RELEASE, tmp_path)
    own = "pool.name=kept,workNamespace=kept-work,customResources=false,tls.enabled=false,"
    own += "server.enabled=false,server.url=http://far,gateway.replicas=0,webhook.replicas=0"

    def helm(verb, chart, *more):
        flags = ("--namespace=kept", "--no-hooks", "--disable-openapi-validation", f"--set={own}")
        kubernetes.run("helm", verb, "kept", chart, *flags, *more)
        manifest = kubernetes.run("helm", "get", "manifest", "kept", "--namespace=kept").stdout
        return "SYS_ADMIN" in manifest, 'controller-gangs: "true"' in manifest

    helm("install", released, "--create-namespace")

    assert helm("upgrade", CHART, "--reset-then-reuse-values") == (False, False)
    assert helm("upgrade", CHART, "--set=agent.interceptPorts=true") == (True, False)
    assert helm("upgrade", CHART, "--set=controllerGangs=true") == (True, True)
    assert helm("upgrade", CHART, "--set=agent.interceptPorts=false") == (False, True)


def test_the_optional_parts_render(render):
    rendered = render("serviceMonitor.enabled=true,openshift=true,work.hostNetwork=true")

    assert "kind: ServiceMonitor" in rendered
    assert "securitycontextconstraints" in rendered
    assert "runAsUser: 10001" not in rendered
    assert "http://" not in rendered


def test_tls_can_be_left_to_a_mesh_and_a_further_cluster_trusts_what_it_is_given(render):
    plain = render("tls.enabled=false")
    further = render("tls.enabled=false,server.enabled=false,server.url=https://far,server.ca=PEM")

    assert "--advertise-url=http://release-name-server.default.svc:7420" in plain
    assert "TIDELANE_CA_FILE" not in plain
    assert 'ca.crt: "PEM"' in further
    assert further.count("configMap: {name: release-name-server-ca}") == 2
    assert "CustomResourceDefinition" not in further


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("server.url=http://far", "Write https://, or set tls.enabled=false"),
        ("server.replicas=2", "several servers need PostgreSQL"),
        ("tls.source=certmanager", "write job, cert-manager or secrets"),
        ("controllerGangs=yes", 'write true or false, not "yes"'),
        ("tls.source=secrets", "tls.ca: "),
    ],
)
def test_values_that_cannot_work_are_refused(render, options, advice):
    assert advice in render(options)


def test_nodes_for_virtual_machines_get_an_agent_that_needs_no_gpu_driver(render):
    rendered = objects(render("agent.vmOnlyNodes=true,runtimeClassName=nvidia", "site"))
    pods = {
        each["metadata"]["name"]: json.dumps(each["spec"]["template"]["spec"])
        for each in rendered
        if each["kind"] == "DaemonSet"
    }

    for needed_with_a_driver in ("runtimeClassName", "--by-kubelet", '"tidelane.dev/gpu"'):
        assert needed_with_a_driver in pods["site-agent"]
        assert needed_with_a_driver not in pods["site-vm-agent"]
    assert "--no-gpus" in pods["site-vm-agent"]
    assert '"In", "values": ["vm-passthrough"' in pods["site-vm-agent"]
    assert '"NotIn", "values": ["vm-passthrough"' in pods["site-agent"]
