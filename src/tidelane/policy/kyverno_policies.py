"""Kyverno's ClusterPolicy and Policy, as far as their rules are `validate.cel`."""

import re
from collections.abc import Iterable

from tidelane.policy.admission_policies import NO_PARAMETERS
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

_ACTIONS = ("Enforce", "Audit", "enforce", "audit")
_NOT_CEL = ("mutate", "generate", "verifyImages", "preconditions", "context")


class _Unhonoured(Exception):
    """Without this part a rule would mean something else, so all of the rule is left out."""

    def __init__(self, part: Part, cause: str = "only CEL validation can be honoured.") -> None:
        super().__init__(f"{part.path}: {cause}")


def read_cluster_policy(name: str, manifest: Part) -> ParsedPolicy:
    spec, rules, left_out = manifest["spec"], [], []
    spec.pass_over("background", "webhookTimeoutSeconds", "schemaValidation")
    for rule in spec["rules"]:
        try:
            rules.append(_rule(name, manifest, rule))
        except _Unhonoured as cause:
            left_out.append(f"{cause} The rule {rule['name'].text('')} is left out.")
            rule.pass_over()
    if not rules:
        raise spec["rules"].refusal(" ".join(["no rule of it can be honoured.", *left_out]))
    manifest.warnings += left_out
    return ParsedPolicy(rules)


def _rule(name: str, manifest: Part, rule: Part) -> Rule:
    spec, validate = manifest["spec"], rule["validate"]
    cel = validate["cel"]
    if unknown := next((rule[key] for key in _NOT_CEL if rule[key]), None):
        raise _Unhonoured(unknown)
    if not cel["expressions"]:
        others = [key for key in validate.data or () if key not in ("message", "failureAction")]
        raise _Unhonoured(validate[others[0]] if others else validate)
    if cel["paramKind"]:
        raise _Unhonoured(cel["paramKind"], NO_PARAMETERS)
    scope = [_matched(rule["match"]), none_of(_matched(rule["exclude"]))]
    if "false" in scope:
        raise _Unhonoured(rule["match"], "it does not match the creation of pods.")
    if manifest["kind"].text() == "Policy":
        namespace = manifest["metadata"]["namespace"].text("default")
        scope.append(f"request.namespace == {quoted(namespace)}")
    rule.pass_over("name", "skipBackgroundRequests")
    validate.pass_over("allowExistingViolations")
    usual = spec["validationFailureAction"].choice(_ACTIONS, "Audit")
    enforced = validate["failureAction"].choice(_ACTIONS, usual).lower() == "enforce"
    lenient = "warn" if spec["emitWarning"] else "audit"
    action = "refuse" if enforced else lenient
    fails = spec["failurePolicy"].choice(("Fail", "Ignore"), "Fail") == "Fail"
    return Rule(
        name,
        "pod",
        conditions_of(all_of(scope), rule["celPreconditions"]),
        checks_of(cel["expressions"], validate["message"].text("")),
        variables_of(cel["variables"]),
        action,
        on_error=action if fails else "",
    )


def _matched(match: Part) -> str:
    if match["any"]:
        return any_of(map(_filter, match["any"]))
    conditions = [_filter(each) for each in match["all"]] if match["all"] else [_filter(match)]
    return "false" if "false" in conditions or not match else all_of(conditions)


def _filter(entry: Part) -> str:
    for key in ("roles", "clusterRoles"):
        if entry[key]:
            raise _Unhonoured(entry[key], "the roles of a cluster are not known here.")
    resources = entry["resources"]
    kinds, operations = resources["kinds"].texts(), resources["operations"].texts()
    if (kinds and not any(re.fullmatch(r"(.*/)?Pod|\*", kind) for kind in kinds)) or (
        operations and "CREATE" not in operations
    ):
        entry.pass_over()
        return "false"
    names = [*resources["names"].texts(), *filter(None, [resources["name"].text("")])]
    conditions = [
        _like("request.name", names),
        _like("request.namespace", resources["namespaces"].texts()),
        selected(resources["selector"], "object"),
        selected(resources["namespaceSelector"], "namespaceObject"),
        any_of(map(_subject, entry["subjects"])) if entry["subjects"] else "true",
    ]
    if resources["annotations"]:
        raise _Unhonoured(resources["annotations"], "workloads have no annotations.")
    if re.search(r"[*?]", str(resources["selector"].data)):
        raise _Unhonoured(resources["selector"], "wildcards in labels cannot be honoured.")
    return all_of(conditions)


def _subject(subject: Part) -> str:
    kind, name = subject["kind"].text(), subject["name"].text()
    subject.pass_over("apiGroup")
    if kind == "Group":
        return f"request.userInfo.groups.exists(g, {_like('g', [name])})"
    if kind == "ServiceAccount":
        name = f"system:serviceaccount:{subject['namespace'].text()}:{name}"
    return _like("request.userInfo.username", [name])


def _like(value: str, globs: Iterable[str]) -> str:
    patterns = [re.escape(glob).replace(r"\*", ".*").replace(r"\?", ".") for glob in globs]
    whole = f"^({'|'.join(patterns)})$"
    return f"{value}.matches({quoted(whole)})" if patterns else "true"
