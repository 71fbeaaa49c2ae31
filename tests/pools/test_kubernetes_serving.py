"""From the annotations of a serving pod to a service."""

import msgspec
import pytest

from harness.installation import pod
from harness.manifests import QUEUE, model_server, settings
from tidelane.model.errors import Refused
from tidelane.model.specs.parsing import parse_spec
from tidelane.pools.kubernetes.admission.mutation import Admission
from tidelane.pools.kubernetes.client.objects import Pod
from tidelane.pools.kubernetes.controller.adoption import spec_for


def spec_of(manifest, owner="", **annotations):
    owners = [{"kind": owner, "uid": "u"}] if owner else []
    manifest["metadata"] |= {"name": "p", "labels": QUEUE, "ownerReferences": owners}
    manifest["metadata"]["annotations"] = settings(**annotations)
    gated = msgspec.convert(Admission().admit("Pod", manifest, None), Pod)
    return parse_spec(spec_for([gated], None, "lab", {}))


def test_a_pod_with_a_port_is_a_service_that_is_ready_when_its_probe_says():
    spec = spec_of(model_server(), port=8000, concurrency=64)

    assert (spec.type, spec.tier, spec.health, spec.concurrency) == (
        "service",
        "online",
        "/health",
        64,
    )
    assert spec_of(model_server(), port=9000).health is None


def test_a_statefulset_is_online_only_if_it_has_a_readiness_probe():
    assert spec_of(model_server(), "StatefulSet").tier == "online"
    assert spec_of(pod(""), "StatefulSet").tier == "offline"
    assert spec_of(model_server(), "StatefulSet", tier="offline").tier == "offline"


@pytest.mark.parametrize(
    ("spec", "annotations", "words"),
    [
        ({}, {"port": "http"}, "is not a port"),
        ({}, {"port": 70000}, "is not a port"),
        ({}, {"offload": "vllm"}, "Name their port"),
        ({}, {"min_awake": 1}, "Name their port"),
        ({}, {"port": 80, "concurrency": 0}, "tidelane.dev/concurrency"),
        ({"hostNetwork": True}, {"port": 80}, "a network of its own"),
    ],
)
def test_bad_settings_are_refused_with_the_way_out(spec, annotations, words):
    with pytest.raises(Refused, match=words):
        spec_of(pod("", spec=spec), **annotations)
