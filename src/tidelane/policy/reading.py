"""Policy specs of every kind into rules."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from tidelane.model.errors import Problem, Refused
from tidelane.model.specs.governance import PolicySpec
from tidelane.policy.admission_policies import read_binding, read_kyverno_policy, read_policy
from tidelane.policy.kyverno_policies import read_cluster_policy
from tidelane.policy.manifest_parts import Part
from tidelane.policy.rules import Expression, ParsedPolicy, Rule, RuleCheck

_READERS: dict[str, Callable[[str, Part], ParsedPolicy]] = {
    "ValidatingAdmissionPolicy": read_policy,
    "ValidatingAdmissionPolicyBinding": read_binding,
    "ValidatingPolicy": read_kyverno_policy,
    "NamespacedValidatingPolicy": read_kyverno_policy,
    "ClusterPolicy": read_cluster_policy,
    "Policy": read_cluster_policy,
}


def read(spec: PolicySpec) -> ParsedPolicy:
    if spec.manifest is None:
        when = (Expression(spec.when, "when"),) if spec.when else ()
        condition = Expression(spec.validate or "", "validate")
        checks = (RuleCheck(condition, spec.message or ""),) if spec.validate else ()
        rule = Rule(spec.name, "workload", when, checks, action=spec.action, defaults=spec.defaults)
        return ParsedPolicy([rule])
    manifest = Part(spec.manifest)
    if (kind := manifest["kind"].text()) not in _READERS:
        message = f"a {kind} cannot be honoured. These can: {', '.join(_READERS)}."
        raise Refused(Problem(message, "kind"))
    reading = _READERS[kind](spec.name, manifest)
    manifest.pass_over("apiVersion", "metadata", "status")
    unread = [f"{path}: it cannot be honoured, and is ignored." for path in manifest.unread()]
    reading.warnings = list(dict.fromkeys(manifest.warnings + unread))
    return reading


def rules_of(policies: Sequence[PolicySpec]) -> list[Rule]:
    """An admission policy acts once for each of its bindings. With none it only audits."""
    readings = {spec.name: read(spec) for spec in policies}
    rules: list[Rule] = []
    for name, reading in readings.items():
        bindings = [other.rules[0] for other in readings.values() if other.binds == name]
        if reading.needs_binding and bindings:
            rules += (_bound(reading.rules[0], binding) for binding in bindings)
        elif not reading.binds:
            rules += reading.rules
    return rules


def loose_ends(spec: PolicySpec, others: Sequence[PolicySpec]) -> list[str]:
    reading = read(spec)
    if reading.needs_binding and not any(read(other).binds == spec.name for other in others):
        return ["no binding names it, so as in Kubernetes it refuses nothing. It is only audited."]
    if reading.binds and not any(o.name == reading.binds and read(o).needs_binding for o in others):
        return [f"spec.policyName: there is no ValidatingAdmissionPolicy {reading.binds} yet."]
    return []


def _bound(rule: Rule, binding: Rule) -> Rule:
    on_error = binding.action if rule.on_error else ""
    return replace(rule, when=binding.when + rule.when, action=binding.action, on_error=on_error)
