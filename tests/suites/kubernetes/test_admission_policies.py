"""The same ValidatingAdmissionPolicy, before the real API server and before Tidelane."""

import pytest

from harness.kubernetes import ApiError
from harness.live import until
from tidelane.model.identity import Identity, Role
from tidelane.model.specs.parsing import parse_spec
from tidelane.policy.gate import Case, Gate
from tidelane.policy.reading import rules_of
from tidelane.policy.subjects import NAMESPACE_LABEL, pod_of

GROUP = "admissionregistration.k8s.io/v1"
QUEUES = ["policed", "policed-too"]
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
    "namespace": {"check": "namespaceObject.metadata.name == 'policed' && oldObject == null"},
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
    {"image": "a:2", "labels": {"team": "speech"}, "env": {"DEBUG": "1"}, "queue": QUEUES[1]},
    {"image": "a:2", "type": "service", "gpu": 0.5, "cpu": 2},
]


def manifests(name, check, actions=("Deny",), match=None, **fields):
    name = f"compared-{name}"
    wording = {key: fields.pop(key) for key in ("message", "messageExpression") if key in fields}
    policy = {"matchConstraints": {"resourceRules": [PODS], **(match or {})}, **fields}
    policy["validations"] = [{"expression": check, **wording}]
    ours = {"matchExpressions": [{"key": NAMESPACE_LABEL, "operator": "In", "values": QUEUES}]}
    binding = {"policyName": name, "validationActions": list(actions)}
    binding["matchResources"] = {"namespaceSelector": ours}
    head = {"apiVersion": GROUP, "metadata": {"name": name}}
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


def spec_of(number):
    usual = {"type": "job", "name": f"w{number}", "run": "true", "queue": QUEUES[0]}
    return parse_spec(usual | WORKLOADS[number])


def refusal_by(kubernetes, pod):
    path = f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods?dryRun=All"
    try:
        kubernetes.request("POST", path, pod)
    except ApiError as error:
        return str(error)
    return ""


@pytest.fixture(scope="module")
def gate(kubernetes):
    for queue in QUEUES:
        kubernetes.add_namespace(queue)
    return Gate()


@pytest.fixture
def enforce(kubernetes):
    """Applies manifests, and waits until the API server acts on these and on no others."""
    paths = []

    def post(documents):
        for resource, document in documents.items():
            kubernetes.request("POST", f"/apis/{GROUP}/{resource}", document)
            paths.append(f"/apis/{GROUP}/{resource}/{document['metadata']['name']}")

    def apply(name, documents):
        post(documents)
        # Changes arrive in order, so once this later policy acts, those before it do too.
        post(manifests(f"{name}-canary", "request.name != 'canary'", message=f"{name} is in force"))
        canary = pod_of(spec_of(1))
        canary["metadata"]["name"] = "canary"
        until(lambda: f"compared-{name}" in refusal_by(kubernetes, canary), within=60)

    yield apply
    for path in paths:
        kubernetes.request("DELETE", path)


@pytest.mark.parametrize("name", POLICIES)
def test_the_verdicts_are_those_of_the_api_server(kubernetes, gate, enforce, name):
    documents = manifests(name, **POLICIES[name])
    policies = list(map(parse_spec, documents.values()))
    gate.vet(policies, [])
    enforce(name, documents)

    for spec in map(spec_of, range(len(WORKLOADS))):
        findings = gate.review(Case(Identity("ada", Role.MEMBER), spec), rules_of(policies), {})[1]
        ours = [finding.message for finding in findings if finding.action == "refuse"]
        theirs = refusal_by(kubernetes, pod_of(spec))

        assert bool(ours) == bool(theirs), (spec.name, ours, theirs)
        assert not theirs or f"compared-{name}" in theirs
        if ours and "cannot be evaluated" not in ours[0]:
            assert ours[0] in theirs.encode().decode("unicode_escape")
