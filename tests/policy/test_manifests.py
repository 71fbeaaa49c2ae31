import pytest

from tidelane.model.errors import Refused

PODS = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
PINNED = {"expression": "object.spec.containers.all(c, !c.image.endsWith(':latest'))"}


def manifest(kind, spec, **metadata):
    document = {"kind": kind, "metadata": {"name": "p0", **metadata}, "spec": spec}
    return {"manifest": document}


def policy(*validations, kind="ValidatingAdmissionPolicy", **spec):
    constraints = {"resourceRules": [PODS]}
    return manifest(kind, {"matchConstraints": constraints, "validations": [*validations], **spec})


def binding(*actions, **spec):
    spec = {"policyName": "p0", "validationActions": list(actions or ["Deny"]), **spec}
    return manifest("ValidatingAdmissionPolicyBinding", spec)


def kyverno(*rules, kind="ClusterPolicy", **metadata):
    usual = {"name": "r", "match": {"any": [{"resources": {"kinds": ["Pod"]}}]}}
    usual |= {"validate": {"cel": {"expressions": [PINNED]}}}
    spec = {"validationFailureAction": "Enforce", "rules": [usual | rule for rule in rules]}
    return manifest(kind, spec, **metadata)


def test_manifests_are_read_as_kubernetes_users_write_them(rulebook):
    rules = rulebook("""
        apiVersion: admissionregistration.k8s.io/v1
        kind: ValidatingAdmissionPolicy
        metadata: {name: memory}
        spec:
          matchConstraints:
            resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: ["*"], resources: [pods]}]
          variables:
            - {name: limits, expression: "object.spec.containers[0].resources.?limits"}
            - {name: unused, expression: "object.no.such.field"}
            - {name: memory, expression: "variables.limits.?memory.orValue('0') // bytes"}
          validations:
            - expression: quantity(variables.memory).isLessThan(quantity('64Gi'))
              messageExpression: "variables.memory + ' is too much for ' + request.userInfo.username"
        ---
        apiVersion: admissionregistration.k8s.io/v1
        kind: ValidatingAdmissionPolicyBinding
        metadata: {name: memory}
        spec: {policyName: memory, validationActions: [Deny]}
    """)  # noqa: E501

    assert rules.warnings == []
    assert rules.messages(memory="1TiB") == ["1Ti is too much for ada"]
    assert rules.messages(memory="65535MiB") == rules.messages() == []


def test_a_binding_chooses_the_action_and_the_workloads(rulebook):
    in_prod = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "prod"}}}
    unexcused = {"objectSelector": {"matchExpressions": [{"key": "x", "operator": "DoesNotExist"}]}}
    rules = rulebook(
        policy(PINNED),
        binding("Deny", matchResources=in_prod),
        binding("Warn", "Audit", matchResources=unexcused),
    )

    assert rules.actions(image="a:latest", queue="prod") == ["refuse", "warn"]
    assert rules.actions(image="a:latest") == ["warn"]
    assert rules.actions(image="a:latest", labels={"x": ""}) == []


def test_a_policy_without_a_binding_refuses_nothing_and_says_so(rulebook):
    rules = rulebook(policy(PINNED))

    assert "no binding names it" in rules.warnings[0]
    assert rules.actions(image="a:latest") == ["audit"]


@pytest.mark.parametrize(("failure", "actions"), [("Fail", ["refuse"]), ("Ignore", [])])
def test_the_failure_policy_says_what_an_error_does(rulebook, failure, actions):
    erring = {"expression": "object.metadata.labels.team != ''"}

    assert rulebook(policy(erring, failurePolicy=failure), binding()).actions() == actions


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (policy(PINNED, paramKind={"kind": "ConfigMap"}), "spec.paramKind: parameters live in"),
        (
            policy(PINNED, {"expression": "authorizer.path('/').check('get').allowed()"}),
            "spec.validations.1.expression: column 1: questions to the authorizer",
        ),
        (
            policy({"expression": "variables.b"}, variables=[{"name": "a", "expression": "1"}]),
            "column 1: undeclared reference to 'variables.b'",
        ),
        (policy("true"), "spec.validations.0: expected a mapping"),
        (manifest("MutatingAdmissionPolicy", {}), "a MutatingAdmissionPolicy cannot be honoured"),
        (kyverno({"validate": {"pattern": {"a": "b"}}}), "spec.rules.0.validate.pattern: only CEL"),
    ],
)
def test_a_policy_that_could_not_work_is_refused_and_the_part_is_named(rulebook, given, words):
    with pytest.raises(Refused) as refusal:
        rulebook(given)

    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (policy(PINNED, auditAnnotations=[{"key": "k"}]), "spec.auditAnnotations: it cannot be"),
        (
            policy(PINNED, matchConstraints={"resourceRules": [PODS | {"resources": ["jobs"]}]}),
            "does not match the creation of pods",
        ),
        (
            binding(matchResources={"namespaceSelector": {"matchLabels": {"env": "prod"}}}),
            "no queue has the label env",
        ),
        (kyverno({}, {"name": "m", "mutate": {"a": 1}}), "spec.rules.1.mutate: only CEL"),
        (kyverno({}, {"exclude": {"any": [{"roles": ["r"]}]}}), "rules.1.exclude.any.0.roles"),
    ],
)
def test_whatever_is_passed_over_is_named(rulebook, given, words):
    assert words in rulebook(given).warnings[0]


def test_a_kyverno_rule_matches_excludes_and_enforces(rulebook):
    match = {"any": [{"resources": {"kinds": ["Pod", "Job"], "namespaces": ["prod-*"]}}]}
    exclude = {"any": [{"subjects": [{"kind": "Group", "name": "ops"}]}]}
    only_gpus = [{"name": "gpu", "expression": "has(object.spec.containers[0].resources.limits)"}]
    rules = rulebook(kyverno({"match": match, "exclude": exclude, "celPreconditions": only_gpus}))
    bad = {"image": "a:latest", "queue": "prod-eu", "gpu": 1}

    assert rules.warnings == []
    assert rules.actions(**bad) == ["refuse"]
    for excuse in ({"image": "a:1"}, {"queue": "dev"}, {"gpu": None}, {"groups": ("ops",)}):
        assert rules.actions(**bad | excuse) == []


def test_kyvernos_other_kinds(rulebook):
    namespaced = rulebook(kyverno({}, kind="Policy", namespace="prod"))
    newer = rulebook(policy(PINNED, kind="ValidatingPolicy", validationActions=["Warn"]))

    assert namespaced.actions(image="a:latest", queue="prod") == ["refuse"]
    assert namespaced.actions(image="a:latest") == []
    assert newer.actions(image="a:latest") == ["warn"]


@pytest.mark.parametrize(
    ("expression", "named"),
    [
        ("image.GetMetadata('a').config.os == 'linux'", "images"),
        ("resource.List('v1', 'pods', 'a').items == []", "other objects"),
        ("http.Get('a').ok", "HTTP"),
        ("authorizer.path('/a').check('get').allowed()", "authorizer"),
        ("isSemver('1.0.0')", "versions"),
        ("cidr('10.0.0.0/8').containsIP('10.0.0.1')", "addresses"),
    ],
)
def test_a_library_that_is_not_supported_is_named(rulebook, expression, named):
    with pytest.raises(Refused, match=f"{named}.* not supported"):
        rulebook(policy({"expression": expression}), binding())


def test_a_ban_on_host_paths_sees_a_workloads_volumes(rulebook):
    no_etc = "object.spec.?volumes.orValue([]).all(v, v.?hostPath.path.orValue('') != '/etc')"
    read_only = "object.spec.containers[0].?volumeMounts.orValue([]).all(m, has(m.readOnly))"
    checks = [{"expression": no_etc, "message": "etc"}, {"expression": read_only, "message": "rw"}]
    rules = rulebook(policy(*checks), binding())

    assert rules.messages(image="a", volumes=["//etc/./:/x:ro"]) == ["etc"]
    assert rules.messages(image="a", volumes=["data:/x"]) == ["rw"]
    assert rules.messages(image="a", volumes=["/srv:/x:ro"]) == rules.messages() == []
