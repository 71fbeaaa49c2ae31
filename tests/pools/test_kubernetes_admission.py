"""From a user's manifest to a gated pod, and from gated pods to a job."""

from types import SimpleNamespace

import msgspec
import pytest

from harness.installation import pod
from tidelane.model.errors import Refused
from tidelane.model.specs.parsing import parse_spec
from tidelane.pools.kubernetes.admission.mutation import Admission
from tidelane.pools.kubernetes.annotations import adopted_uids
from tidelane.pools.kubernetes.client.objects import Node, Pod
from tidelane.pools.kubernetes.controller import manifests
from tidelane.pools.kubernetes.controller.adoption import spec_for
from tidelane.pools.kubernetes.controller.gangs import gang_of

PRODUCT = "nvidia.com/gpu.product"
NODES = {
    name: msgspec.convert(
        {
            "metadata": {
                "name": name,
                "labels": {"kubernetes.io/hostname": f"{name}.lan", "os": "linux"},
            },
            "status": {"allocatable": {"cpu": "32", "nvidia.com/gpu": "8"}},
        },
        Node,
    )
    for name in ("a", "b")
}


def admitted(manifest, **settings):
    return Admission(**settings).admit("Pod", manifest, None)


def job_of(*manifests):
    pods = [msgspec.convert(admitted(manifest), Pod) for manifest in manifests]
    return parse_spec(spec_for(pods, gang_of(pods[0]), "lab", NODES))


def variables(container):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in container["env"]}


def with_main(manifest, **fields):
    manifest["spec"]["containers"][0].update(fields)
    return manifest


def requiring(*expressions):
    rules = [{"key": key, "operator": op, "values": values} for key, op, values in expressions]
    terms = {"nodeSelectorTerms": [{"matchExpressions": rules}]}
    return {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}}


def test_a_sidecar_sees_no_gpu_whatever_it_asks_by_variable():
    manifest = pod("a")
    greedy = {"name": "side", "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}
    manifest["spec"]["containers"].append(greedy)

    spec = admitted(manifest, runtime_class="nvidia")["spec"]

    main, side = spec["containers"]
    assert main["resources"] == {"limits": {}}
    assert "tidelane.dev/devices" in str(variables(main)["NVIDIA_VISIBLE_DEVICES"])
    assert variables(side) == {"NVIDIA_VISIBLE_DEVICES": "void"}
    assert spec["runtimeClassName"] == "nvidia"


def test_containers_that_each_ask_for_gpus_get_their_own():
    manifest = pod("a", gpus=2)
    second = {"name": "second", "resources": {"limits": {"nvidia.com/gpu": "1"}}}
    manifest["spec"]["containers"].append(second)
    gated = msgspec.convert(admitted(manifest), Pod)
    allocation = SimpleNamespace(id="w-0-0-0", workload="w", node="a")

    patch = manifests.pin(gated, allocation, NODES["a"], ["GPU-x", "GPU-y", "GPU-z"], [])

    annotations = patch["metadata"]["annotations"]
    assert annotations["devices.tidelane.dev/main"] == "GPU-x,GPU-y"
    assert annotations["devices.tidelane.dev/second"] == "GPU-z"


def test_a_pod_with_a_liveness_probe_is_evicted_and_never_paused():
    probe = {"livenessProbe": {"tcpSocket": {"port": 80}}}

    assert job_of(with_main(pod("a"), **probe)).preemption == "evict"
    with pytest.raises(Refused, match="livenessProbe would kill it"):
        admitted(with_main(pod("a", preemption="suspend"), **probe))


def test_the_memory_limit_grows_by_what_may_be_offloaded():
    def limited(**annotations):
        limits = {"nvidia.com/gpu": "2", "memory": "10Gi"}
        return with_main(pod("a", offload="torch", **annotations), resources={"limits": limits})

    (main,) = admitted(limited(gpu_memory="30GiB"))["spec"]["containers"]

    assert main["resources"]["limits"] == {"memory": f"{70 * 1024}Mi"}
    with pytest.raises(Refused, match="gpu-memory"):
        admitted(limited())


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (pod("a", priority="high"), "tidelane.dev/priority: expected a whole number"),
        (pod("a", gpu_memory="lots"), "tidelane.dev/gpu-memory"),
        (pod("a", gpus=4, gpu="H100:2"), "the containers ask for 4"),
        (pod("a", gang="g"), "needs both"),
        (pod("a", gang="g", gang_size="0"), "is not a count"),
        (pod("a", priorty=1), "tidelane.dev/priority"),
        (pod("a", spec={"nodeName": "a"}), "nodeSelector"),
        ({**pod("a"), "metadata": {"labels": {"tidelane.dev/gang": "g"}}}, "are annotations"),
    ],
)
def test_a_bad_pod_is_refused_with_the_way_out(manifest, words):
    with pytest.raises(Refused, match=words):
        admitted(manifest)


@pytest.mark.parametrize(("restart", "spared"), [("Never", True), ("OnFailure", False)])
def test_evictions_spare_a_jobs_retries_where_kubernetes_allows_it(restart, spared):
    template = pod("", queue=None, spec={"restartPolicy": restart})
    marks = {"labels": {"tidelane.dev/queue": "q"}, "annotations": {"tidelane.dev/gang": "g"}}
    job = {"metadata": marks, "spec": {"template": template, "parallelism": 4}}

    spec = Admission().admit("Job", job, None)["spec"]

    assert ("podFailurePolicy" in spec) == spared
    assert spec["template"]["metadata"]["annotations"]["tidelane.dev/gang-size"] == "4"
    assert spec["template"]["spec"] == template["spec"]


def controller(queue="q", spec=None, **annotations):
    metadata = pod("owner", queue=queue, **annotations)["metadata"]
    return {"metadata": metadata, "spec": {"template": pod("", queue=None), **(spec or {})}}


def test_what_is_taken_off_a_controller_leaves_its_pods_too():
    first = controller(gpu=0.5, priority=1)
    first["spec"]["template"]["metadata"]["annotations"]["tidelane.dev/tier"] = "offline"
    stored = Admission().admit("Deployment", first, None)

    def template_after(**changes):
        edited = {**stored, "metadata": controller(**changes)["metadata"]}
        return Admission().admit("Deployment", edited, stored)["spec"]["template"]["metadata"]

    assert template_after(priority=2)["annotations"] == {
        "tidelane.dev/priority": "2",
        "tidelane.dev/tier": "offline",
    }
    assert template_after(queue=None)["labels"] == {}


@pytest.mark.parametrize(
    ("kind", "manifest", "words"),
    [
        ("Deployment", controller(gpu_mem="1GiB"), "tidelane.dev/gpu-memory"),
        ("StatefulSet", controller(gang="g", gang_size=2), 'Write "Parallel"'),
        ("Job", controller(gang="g", spec={"parallelism": 4, "completions": 6}), "the last 2"),
    ],
)
def test_a_bad_controller_is_refused_before_it_makes_pods(kind, manifest, words):
    with pytest.raises(Refused, match=words):
        Admission().admit(kind, manifest, None)


def test_a_jobs_gang_is_no_larger_than_its_completions():
    job = controller(gang="g", spec={"parallelism": 4, "completions": 3})

    template = Admission().admit("Job", job, None)["spec"]["template"]

    assert template["metadata"]["annotations"]["tidelane.dev/gang-size"] == "3"


@pytest.mark.parametrize(
    ("size", "gpus", "more", "nodes", "each"),
    [(4, 1, {}, 1, 4), (6, 2, {}, 2, 6), (5, 2, {}, 2, 6), (4, 1, {"pods_per_node": 2}, 2, 2)],
)
def test_a_gang_folds_onto_equal_nodes(size, gpus, more, nodes, each):
    job = job_of(*(pod(f"p{n}", gpus, gang="g", gang_size=size, **more) for n in range(size)))

    assert (job.name, job.nodes.min, job.gpu.count) == ("g", nodes, each)


def test_workers_with_other_settings_are_no_gang():
    with pytest.raises(Refused, match="p0 and p1 differ"):
        job_of(*(pod(f"p{n}", priority=n, gang="g", gang_size=2) for n in range(2)))


def test_selectors_and_affinity_become_the_jobs():
    spec = requiring((PRODUCT, "In", ["H100", "H200"]), ("zone", "In", ["z"]), ("os", "Exists", []))

    job = job_of(pod("a", spec={**spec, "nodeSelector": {"kubernetes.io/hostname": "b.lan"}}))

    assert job.selector == {"zone": "z", "node": "b", "pool": "lab"}
    assert job.gpu.models == ("H100", "H200")


def test_only_a_namespaces_own_workload_stands_for_pods():
    labels = {"tidelane.dev/pods": "u1,u2"}

    assert adopted_uids("team@lab", labels, "lab") == ["u1", "u2"]
    assert adopted_uids("ada", labels, "lab") == []


def test_gpus_that_a_pod_would_not_get_are_refused():
    with pytest.raises(Refused, match=r"whole GPUs.*tidelane.dev/gpu: 0.5"):
        admitted(pod("half", gpus="500m"))
    warming = pod("", gpus=2)["spec"]["containers"][0] | {"name": "warm"}
    with pytest.raises(Refused, match=r"init container warm.*fewer than its 2"):
        admitted(pod("late", gpus=1, spec={"initContainers": [warming]}))


def test_resources_of_the_pod_as_a_whole_are_booked_and_get_memory_to_offload():
    whole = {"resources": {"requests": {"cpu": "30"}, "limits": {"memory": "1Gi"}}}
    manifest = pod("whole", gpus=2, spec=whole, offload="driver", gpu_memory="4GiB")
    manifest["spec"]["containers"][0]["resources"]["requests"] = {"cpu": "1"}

    assert job_of(manifest).written()["cpu"] == 30
    assert admitted(manifest)["spec"]["resources"]["limits"] == {"memory": "9216Mi"}


@pytest.mark.parametrize(
    "resource", ["nvidia.com/mig-1g.10gb", "nvidia.com/gpu.shared", "amd.com/gpu"]
)
def test_a_gpu_that_no_quota_would_count_is_refused(resource):
    with pytest.raises(Refused, match=f"does not schedule {resource}"):
        admitted(with_main(pod("a"), resources={"limits": {resource: "1"}}))


def test_a_resource_claim_is_refused():
    claims = [{"name": "gpu", "resourceClaimTemplateName": "one"}]

    with pytest.raises(Refused, match="resourceClaims"):
        admitted(pod("a", gpus=0, spec={"resourceClaims": claims}))


def test_a_fraction_goes_to_the_main_container_and_not_to_argos_sidecar():
    manifest = pod("a", gpus=0, gpu="0.5")
    manifest["spec"]["containers"].insert(0, {"name": "wait", "image": "argoexec"})

    wait, main = admitted(manifest, by_kubelet=True)["spec"]["containers"]

    assert variables(wait) == {"NVIDIA_VISIBLE_DEVICES": "void"}
    assert main["resources"]["limits"] == {"tidelane.dev/gpu": "1"}


def test_by_kubelet_no_variable_overrides_the_platforms():
    manifest = with_main(pod("a", 2), env=[{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}])

    (main,) = admitted(manifest, by_kubelet=True)["spec"]["containers"]

    assert (main["env"], main["resources"]["requests"]) == ([], {"tidelane.dev/gpu": "2"})
