"""A workload through its preset, the defaults and the rules; and a new rule through its checks."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from tidelane.model.errors import Problem, Refused
from tidelane.model.identity import Identity, Role
from tidelane.model.specs.base import Spec
from tidelane.model.specs.governance import PolicySpec, PresetSpec
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.specs.workloads import JobSpec, WorkloadSpec
from tidelane.model.team_views import PolicyCheck, Violation
from tidelane.policy.presets import completed, presets_for, sized
from tidelane.policy.reading import loose_ends, read, rules_of
from tidelane.policy.rules import REPORT, Finding, Rule
from tidelane.policy.sandbox import Sandbox
from tidelane.policy.subjects import pod_of, pod_subject, workload_fields, workload_subject

_SAMPLE = {"type": "job", "name": "sample", "run": "true", "image": "sample", "gpu": 1}
_SAMPLE |= {"gpu_memory": "1GiB", "max_duration": "1h", "idle_timeout": "1h", "port": 1}
_PLAIN = {"type": "job", "name": "sample", "run": "true", "gpu": 1}
_ORDINARY = {
    "a plain job": _PLAIN,
    "a job with half a GPU and half a core": _SAMPLE | {"gpu": 0.5, "cpu": 0.5},
    "a job without GPUs": _PLAIN | {"gpu": None},
    "a service": _PLAIN | {"type": "service"},
}
_SOMEONE = Identity("someone", Role.MEMBER)


@dataclass(frozen=True)
class Case:
    owner: Identity
    spec: WorkloadSpec
    pod: Mapping[str, Any] | None = None
    """The real pod, where the workload came as one."""
    document: int | None = None
    """Its place in the request. None for what already runs, which is judged as it stands."""


class PolicyAdmission:
    """With rules, its methods block until another process has answered."""

    def __init__(self) -> None:
        self._sandbox = Sandbox()

    def vet(self, specs: Sequence[Spec], applied: Sequence[PolicySpec]) -> dict[int, list[str]]:
        """Refuses the bad policies among specs. Returns the warnings for each other, by place."""
        given = {place: spec for place, spec in enumerate(specs) if isinstance(spec, PolicySpec)}
        warnings, problems = {}, list[Problem]()
        for place, policy in given.items():
            try:
                warnings[place] = self._vet(policy)
            except Refused as refusal:
                problems += (replace(problem, document=place) for problem in refusal.problems)
        if problems:
            raise Refused(*problems)
        together = in_force(applied, specs)
        pitfalls = self._pitfalls(together) if any(not p.manifest for p in given.values()) else {}
        return {
            place: warnings[place] + loose_ends(policy, together) + pitfalls.get(policy.name, [])
            for place, policy in given.items()
        }

    def review(
        self, case: Case, rules: list[Rule], presets: Mapping[str, PresetSpec]
    ) -> tuple[WorkloadSpec, list[Finding]]:
        """The spec as it would run, and the rules that it does not meet."""
        case = replace(case, spec=sized(case.spec, presets))
        findings = []
        if any(rule.defaults for rule in rules):
            answer = self._sandbox.ask("defaults", rules, _subjects(rules, case))
            spec, findings = case.spec, answer.findings
            for index in answer.applying:
                spec = completed(spec, rules[index].defaults)
            case = replace(case, spec=spec if case.spec.preset else sized(spec, presets))
        return case.spec, list(dict.fromkeys(findings + self._findings(case, rules)))

    def trial(
        self,
        specs: Sequence[Spec],
        applied: Sequence[PolicySpec],
        cases: Sequence[Case],
        presets: Mapping[str, PresetSpec],
    ) -> PolicyCheck:
        """What the policies among `specs`, beside those applied, would say of these workloads."""
        warnings = self.vet(specs, applied)
        policies = in_force(applied, specs)
        rules, violations = rules_of(policies), list[Violation]()
        for case in cases:
            name = f"{case.owner.user}/{case.spec.name}"
            try:
                if case.document is None:
                    findings = self._findings(case, rules)
                else:
                    name, findings = case.spec.name, self.review(case, rules, presets)[1]
            except Refused as refusal:
                problems = (replace(p, document=case.document) for p in refusal.problems)
                raise Refused(*problems) from None
            violations += (
                Violation(name, each.policy, each.action, each.message, case.document)
                for each in findings
            )
        notes = [f"{specs[place].name}: {text}" for place in warnings for text in warnings[place]]
        return PolicyCheck(len(cases), len(policies), violations, notes)

    def _vet(self, policy: PolicySpec) -> list[str]:
        reading = read(policy)
        subjects = _subjects(reading.rules, Case(_SOMEONE, JobSpec.model_validate(_SAMPLE)))
        answer = self._sandbox.ask("vet", reading.rules, subjects, workload_fields())
        if faults := [*answer.problems, *_bad_defaults(policy.defaults)]:
            raise Refused(*faults)
        return reading.warnings

    def _pitfalls(self, policies: Sequence[PolicySpec]) -> dict[str, list[str]]:
        """By policy, the first ordinary workload that it would refuse only because it errs."""
        own = rules_of([policy for policy in policies if not policy.manifest])
        rules = [structs.replace(rule, on_error=REPORT) for rule in own]
        presets, found = presets_for((), ()), dict[str, list[str]]()
        for what, written in _ORDINARY.items():
            spec = parse_spec(written)
            assert isinstance(spec, WorkloadSpec)
            with suppress(Refused):
                for each in self.review(Case(_SOMEONE, spec), rules, presets)[1]:
                    if each.action == REPORT:
                        text = f"it errs on {what}, and so refuses it: {each.message}."
                        found.setdefault(each.policy, [text])
        return found

    def _findings(self, case: Case, rules: list[Rule]) -> list[Finding]:
        if not any(rule.checks for rule in rules):
            return []
        return self._sandbox.ask("checks", rules, _subjects(rules, case)).findings


def in_force(applied: Sequence[PolicySpec], specs: Sequence[Spec]) -> list[PolicySpec]:
    by_name = {spec.name: spec for spec in (*applied, *specs) if isinstance(spec, PolicySpec)}
    return [by_name[name] for name in sorted(by_name)]


def _subjects(rules: Sequence[Rule], case: Case) -> dict[str, dict[str, Any]]:
    wanted, subjects = {rule.subject for rule in rules}, {}
    if "workload" in wanted:
        subjects["workload"] = workload_subject(case.owner, case.spec)
    if "pod" in wanted:
        subjects["pod"] = pod_subject(case.owner, case.pod or pod_of(case.spec))
    return subjects


def _bad_defaults(defaults: Mapping[str, Any]) -> list[Problem]:
    problems: list[Problem] = []
    for field, value in defaults.items():
        kind = "service" if field in set(workload_fields()) - set(JobSpec.model_fields) else "job"
        try:
            if field in ("type", "name"):
                raise Refused(Problem("every spec gives its own. Remove it.", field))
            parse_spec({"type": kind, "name": "sample", field: value})
        except Refused as refusal:
            problems += (replace(p, field=f"defaults.{p.field}") for p in refusal.problems)
    return problems
