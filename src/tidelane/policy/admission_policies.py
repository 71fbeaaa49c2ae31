"""ValidatingAdmissionPolicy, its binding, and Kyverno's ValidatingPolicy, which extends it."""

from tidelane.policy.manifest_parts import (
    Part,
    all_of,
    any_of,
    checks_of,
    conditions_of,
    none_of,
    quoted,
    selected,
    variables_of,
)
from tidelane.policy.rules import ParsedPolicy, Rule

_ACTIONS = {"Deny": "refuse", "Warn": "warn", "Audit": "audit"}
_POD_CREATION = {
    "apiGroups": {"", "*"},
    "apiVersions": {"v1", "*"},
    "operations": {"CREATE", "*"},
    "resources": {"pods", "*", "*/*", "pods/*"},
}
NO_PARAMETERS = "parameters live in a cluster, and cannot be honoured. Write them as variables."


def read_policy(name: str, manifest: Part) -> ParsedPolicy:
    return ParsedPolicy([_rule(name, manifest, "audit")], needs_binding=True)


def read_kyverno_policy(name: str, manifest: Part) -> ParsedPolicy:
    spec = manifest["spec"]
    if spec["evaluation"]["mode"].text("Kubernetes") != "Kubernetes":
        raise spec["evaluation"]["mode"].refusal("only rules about pods can be honoured.")
    spec.pass_over("autogen", "webhookConfiguration")
    spec["evaluation"].pass_over("background")
    if spec["evaluation"]["admission"]["enabled"].data is False:
        spec.pass_over("validationActions")
        return ParsedPolicy([_rule(name, manifest, "audit")])
    return ParsedPolicy([_rule(name, manifest, _action(spec["validationActions"]))])


def read_binding(name: str, manifest: Part) -> ParsedPolicy:
    spec = manifest["spec"]
    if not spec["validationActions"]:
        raise spec["validationActions"].refusal("it is missing. Add [Deny], [Warn] or [Audit].")
    when = conditions_of(_matched(spec["matchResources"], without_rules="true"), Part(None))
    rule = Rule(name, "pod", when, action=_action(spec["validationActions"]))
    return ParsedPolicy([rule], binds=spec["policyName"].text())


def _rule(name: str, manifest: Part, action: str) -> Rule:
    spec = manifest["spec"]
    if spec["paramKind"]:
        raise spec["paramKind"].refusal(NO_PARAMETERS)
    if not spec["validations"]:
        raise spec["validations"].refusal("it is missing. Add an expression.")
    scope = _matched(spec["matchConstraints"], without_rules="false")
    if scope == "false":
        spec["matchConstraints"].warn("it does not match the creation of pods, so it does nothing.")
    elif manifest["kind"].text().startswith("Namespaced"):
        namespace = manifest["metadata"]["namespace"].text("default")
        scope = all_of([scope, f"request.namespace == {quoted(namespace)}"])
    fails = spec["failurePolicy"].choice(("Fail", "Ignore"), "Fail") == "Fail"
    return Rule(
        name,
        "pod",
        conditions_of(scope, spec["matchConditions"]),
        checks_of(spec["validations"]),
        variables_of(spec["variables"]),
        action,
        on_error=action if fails else "",
    )


def _action(actions: Part) -> str:
    given = [action.choice(_ACTIONS) for action in actions] or ["Deny"]
    return next(ours for theirs, ours in _ACTIONS.items() if theirs in given)


def _matched(match: Part, without_rules: str) -> str:
    match.pass_over("matchPolicy")  # Pods have one version.
    included = any_of(map(_covered, match["resourceRules"]))
    conditions = [
        included if match["resourceRules"] else without_rules,
        none_of(any_of(map(_covered, match["excludeResourceRules"]))),
        selected(match["namespaceSelector"], "namespaceObject"),
        selected(match["objectSelector"], "object"),
    ]
    return "false" if "false" in conditions else all_of(conditions)


def _covered(rule: Part) -> str:
    overlaps = [wanted & set(rule[field].texts()) for field, wanted in _POD_CREATION.items()]
    names, scope = rule["resourceNames"].texts(), rule["scope"].text("*")
    if scope == "Cluster" or not all(overlaps):
        return "false"
    return f"request.name in {quoted(names)}" if names else "true"
