"""The same ValidatingAdmissionPolicy, before the real API server and before Tidelane."""

import pytest

from harness.kubernetes_calls import ApiError
from harness.live import until
from tidelane.model.identity import Identity, Role
from tidelane.model.specs.parsing import parse_spec
from tidelane.policy.admission import Case, PolicyAdmission
from tidelane.policy.reading import rules_of
from tidelane.policy.subjects import NAMESPACE_LABEL, pod_of

GROUP = "admissionregistration.k8s.io/v1"
PODS = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
MAIN = "object.spec.containers[0]"
LIMITS = [{"name": "limits", "expression": f"{MAIN}.resources.?limits.orValue({{}})"}]
ERRING = "object.metadata.labels.team != 'sales'"

POLICIES = {
    "registry": {"check": "object.spec.containers.all(c, c.image.startsWith('registry.test/'))"},
    "tag": {"check": f"{MAIN}.image.find(':[a-z0-9.]+$').matches('^:[0-9]')"},
    "labelled": {"check": "has(object.metadata.labels) && 'team' in object.metadata.labels"},
    "optional": {"check": "object.metadata.?labels.?team.orValue('') in ['vision', 'speech']"},
    "pairs": {"check": "object.metadata.labels.all(key, value, value.lowerAscii() == value)"},
    "sets": {"check": f"!sets.intersects({MAIN}.?env.orValue([]).map(e, e.name), ['DEBUG'])"},
    "deadline": {"check": "object.spec.?activeDeadlineSeconds.orValue(86400) <= 3600"},
    "namespace": {
        "check": "namespaceObject.metadata.name == 'policed-namespace' && oldObject == null"
    },
    "gpus": {
        "variables": LIMITS,
        "check": "int(variables.limits[?'nvidia.com/gpu'].orValue('0')) <= 4",
        "messageExpression": "'no ' + variables.limits['nvidia.com/gpu'] + ' for ' + request.name",
    },
    "memory": {
        "variables": [*LIMITS, {"name": "unused", "expression": "object.metadata.labels.absent"}],
        "check": "quantity(variables.limits.?memory.orValue('0')).isLessThan(quantity('64Gi'))",
        "message": "too much memory",
    },
    "cpu": {
        "variables": LIMITS,
        "check": "quantity(variables.limits.cpu).add(quantity('500m')) == quantity('1')",
    },
    "errs": {"check": ERRING},
    "errs-ignored": {"check": ERRING, "failurePolicy": "Ignore"},
    "warns": {"check": ERRING, "actions": ["Warn"]},
    "condition": {"check": "false", "matchConditions": [{"name": "a", "expression": ERRING}]},
    "conditions": {
        "check": "false",
        "matchConditions": [
            {"name": "errs", "expression": ERRING},
            {"name": "big", "expression": f"has({MAIN}.resources.limits)"},
        ],
    },
    "selector": {
        "check": "false",
        "match": {
            "objectSelector": {
                "matchExpressions": [{"key": "team", "operator": "NotIn", "values": ["vision"]}]
            }
        },
    },
    "excluded": {
        "check": "false",
        "match": {"excludeResourceRules": [PODS | {"resourceNames": ["w0", "w2"]}]},
    },
    "updates": {"check": "false", "match": {"resourceRules": [PODS | {"operations": ["UPDATE"]}]}},
}
WORKLOADS = [
    {"image": "trainer:latest"},
    {"image": "registry.test/a:1.2", "labels": {"team": "vision"}, "gpu": 4, "cpu": 0.5},
    {"image": "registry.test/a", "labels": {"team": "sales"}, "gpu": 8, "memory": "64GiB"},
    {"image": "a:2", "labels": {"Owner": "Ada"}, "memory": "65535MiB", "max_duration": "1h"},
    {"image": "a:2", "labels": {"team": "speech"}, "env": {"DEBUG": "1"}},
    {"image": "a:2", "type": "service", "gpu": 0.5, "cpu": 2},
]


def queues_of(name):
    """Each policy is bound to namespaces of its own, so that all can be in force at once."""
    return [f"policed-{name}", f"policed-{name}-too"]


def manifests(name, check, actions=("Deny",), match=None, **fields):
    wording = {key: fields.pop(key) for key in ("message", "messageExpression") if key in fields}
    policy = {"matchConstraints": {"resourceRules": [PODS], **(match or {})}, **fields}
    policy["validations"] = [{"expression": check, **wording}]
    ours = {"key": NAMESPACE_LABEL, "operator": "In", "values": queues_of(name)}
    binding = {"policyName": f"compared-{name}", "validationActions": list(actions)}
    binding["matchResources"] = {"namespaceSelector": {"matchExpressions": [ours]}}
    head = {"apiVersion": GROUP, "metadata": {"name": f"compared-{name}"}}
    return {
        "validatingadmissionpolicies": {
            **head,
            "kind": "ValidatingAdmissionPolicy",
            "spec": policy,
        },
        "validatingadmissionpolicybindings": {
            **head,
            "kind": "ValidatingAdmissionPolicyBinding",
            "spec": binding,
        },
    }


def specs_for(name):
    """The fifth is in the second queue."""
    for number, fields in enumerate(WORKLOADS):
        usual = {"type": "job", "name": f"w{number}", "run": "true"}
        yield parse_spec(usual | fields | {"queue": queues_of(name)[number == 4]})


def refusal_by(kubernetes, pod):
    path = f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods?dryRun=All"
    try:
        kubernetes.request("POST", path, pod)
    except ApiError as error:
        return str(error)
    return ""


@pytest.fixture(scope="module")
def gate():
    return PolicyAdmission()


@pytest.fixture(scope="module", autouse=True)
def _in_force(kubernetes):
    paths = []
    for name, fields in (POLICIES | {"canary": {"check": "false"}}).items():
        for queue in queues_of(name):
            kubernetes.add_namespace(queue)
        for resource, document in manifests(name, **fields).items():
            kubernetes.request("POST", f"/apis/{GROUP}/{resource}", document)
            paths.append(f"/apis/{GROUP}/{resource}/{document['metadata']['name']}")
    # Changes arrive in order, so once the last policy acts, those before it do too.
    canary = pod_of(next(specs_for("canary")))
    until(lambda: "compared-canary" in refusal_by(kubernetes, canary), within=60)
    yield
    for path in paths:
        kubernetes.request("DELETE", path)


@pytest.mark.parametrize("name", POLICIES)
def test_the_verdicts_are_those_of_the_api_server(kubernetes, gate, name):
    policies = list(map(parse_spec, manifests(name, **POLICIES[name]).values()))
    gate.vet(policies, [])

    for spec in specs_for(name):
        findings = gate.review(Case(Identity("ada", Role.MEMBER), spec), rules_of(policies), {})[1]
        ours = [finding.message for finding in findings if finding.action == "refuse"]
        theirs = refusal_by(kubernetes, pod_of(spec))

        assert bool(ours) == bool(theirs), (spec.name, ours, theirs)
        assert not theirs or f"compared-{name}" in theirs
        if ours and "cannot be evaluated" not in ours[0]:
            assert ours[0] in theirs.encode().decode("unicode_escape")
