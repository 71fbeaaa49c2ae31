"""All that stands between a spec that parses and the core: presets, rules, rights and secrets."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC
from typing import Any

from tidelane.model.calendar import parse_moment
from tidelane.model.errors import Problem, Refused
from tidelane.model.identity import Identity, Role
from tidelane.model.records import Workload
from tidelane.model.specs.access import GrantSpec, OidcSpec
from tidelane.model.specs.base import Spec
from tidelane.model.specs.dataset import DatasetSpec
from tidelane.model.specs.governance import PolicySpec, PresetSpec
from tidelane.model.specs.money import BudgetSpec, PriceSpec
from tidelane.model.specs.notify import NotifierSpec
from tidelane.model.specs.workloads import JobSpec, WorkloadSpec
from tidelane.model.team_views import PolicyCheck
from tidelane.policy.admission import Case, PolicyAdmission, in_force
from tidelane.policy.permissions import overreach
from tidelane.policy.presets import presets_for, sized
from tidelane.policy.reading import rules_of
from tidelane.policy.rules import Finding, Rule
from tidelane.policy.sandbox import CutOff
from tidelane.policy.whole_nodes import with_whole_nodes
from tidelane.server.cluster import Cluster
from tidelane.server.launch.secrets import Vault
from tidelane.server.notifications.destinations import check_destinations


@dataclass
class Admitted:
    spec: Spec
    """As it is to be applied."""
    warnings: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    waived: tuple[str, ...] = ()
    """The fields that an admin or a policy chose, for which its owner needs no grant."""


class SpecAdmission:
    def __init__(self, cluster: Cluster, vault: Vault) -> None:
        self._cluster, self._vault = cluster, vault
        self._gate = PolicyAdmission()
        self._policies: list[PolicySpec] = []
        self._rules: list[Rule] = []

    def presets(self, also: Sequence[Spec] = ()) -> dict[str, PresetSpec]:
        state = self._cluster.state
        own = [*state.declared(PresetSpec), *(s for s in also if isinstance(s, PresetSpec))]
        return presets_for(own, (node.hardware for node in state.nodes.values()))

    async def vet(
        self, caller: Identity, specs: Sequence[Spec], pods: Sequence[Mapping[str, Any]]
    ) -> list[Admitted]:
        """A request's own policies and presets already hold for its workloads."""
        admitted, applied = list(map(Admitted, specs)), self._cluster.state.declared(PolicySpec)
        if any(isinstance(spec, PolicySpec) for spec in specs):
            for place, texts in (await asyncio.to_thread(self._gate.vet, specs, applied)).items():
                admitted[place].warnings += texts
        rules, problems = self._rules_of(in_force(applied, specs)), list[Problem]()
        sizes = any(rule.defaults for rule in rules) or any(getattr(s, "preset", 0) for s in specs)
        presets = self.presets(specs) if sizes else {}
        for place, each in enumerate(admitted):
            try:
                if isinstance(each.spec, WorkloadSpec):
                    case = Case(caller, each.spec, pods[place] if pods else None, place)
                    await self._admit_workload(each, case, rules, presets)
                    each.warnings += self._check_notify(caller, each.spec, specs)
                else:
                    self._admit_declaration(each, caller, specs)
            except Refused as refusal:
                problems += (replace(problem, document=place) for problem in refusal.problems)
                if isinstance(refusal, CutOff):
                    break
        if problems:
            raise Refused(*problems)
        return admitted

    async def vet_edit(self, caller: Identity, job: Workload, spec: WorkloadSpec) -> Admitted:
        """Rules judge it as its owner's, and what changes must be within the caller's rights."""
        state = self._cluster.state
        owner = caller if caller.user == job.owner else Identity(job.owner, Role.MEMBER, job.groups)
        reviewed, findings = await self._review_again(Case(owner, spec))
        moves = reviewed.queue != job.spec.queue
        problems = [
            problem
            for problem in overreach(state, caller, reviewed)
            if moves or problem.field == "queue" or spec.priority > job.spec.priority
        ]
        problems += (Problem(_worded(f)) for f in findings if f.action == "refuse")
        if problems:
            raise Refused(*problems)
        changed = {f for f in ("queue", "priority") if getattr(job.spec, f) != getattr(spec, f)}
        waived = {*job.waived} | changed if caller.admin else {*job.waived} - changed
        waived |= _filled(spec, reviewed)
        warnings = [_worded(f) for f in findings if f.action == "warn"]
        return Admitted(reviewed, warnings, findings, tuple(sorted(waived)))

    async def vet_run(self, owner: Identity, job: Workload) -> Admitted:
        """The next run of a schedule, by the grants and policies that hold now."""
        spec, findings = await self._review_again(Case(owner, job.spec))
        waived = {*job.waived} | _filled(job.spec, spec)
        problems = [p for p in overreach(self._cluster.state, owner, spec) if p.field not in waived]
        problems += (Problem(_worded(f)) for f in findings if f.action == "refuse")
        if problems:
            raise Refused(*problems)
        return Admitted(spec, waived=tuple(sorted(waived)))

    async def _review_again(self, case: Case) -> tuple[WorkloadSpec, list[Finding]]:
        rules = self._rules_of(in_force(self._cluster.state.declared(PolicySpec), ()))
        return await self._review(case, rules, self.presets())

    def _rules_of(self, policies: list[PolicySpec]) -> list[Rule]:
        if policies != self._policies:
            self._policies, self._rules = policies, rules_of(policies)
        return self._rules

    async def _review(
        self, case: Case, rules: list[Rule], presets: dict[str, PresetSpec]
    ) -> tuple[WorkloadSpec, list[Finding]]:
        if rules:
            return await asyncio.to_thread(self._gate.review, case, rules, presets)
        return self._gate.review(case, rules, presets)

    async def _admit_workload(
        self, admitted: Admitted, case: Case, rules: list[Rule], presets: dict[str, PresetSpec]
    ) -> None:
        if isinstance(case.spec, JobSpec) and case.spec.exclusive:
            whole, size = with_whole_nodes(self._cluster.state, sized(case.spec, presets))
            case = replace(case, spec=whole)
            admitted.warnings.append(f"it is exclusive, so it books {size} on each node.")
        spec, findings = await self._review(case, rules, presets)
        filled = _filled(case.spec, spec)
        problems = [
            p for p in overreach(self._cluster.state, case.owner, spec) if p.field not in filled
        ]
        secrets = {f"secrets.{variable}": name for variable, name in spec.secrets.items()}
        problems += self._vault.missing(case.owner.user, secrets)
        problems += (Problem(_worded(f)) for f in findings if f.action == "refuse")
        if problems:
            raise Refused(*problems)
        admitted.spec, admitted.findings, admitted.waived = spec, findings, tuple(sorted(filled))
        admitted.warnings += (_worded(f) for f in findings if f.action == "warn")

    def _check_notify(self, caller: Identity, spec: Spec, specs: Sequence[Spec]) -> list[str]:
        if not (isinstance(spec, JobSpec) and spec.notify):
            return []
        given = (*self._cluster.state.declared(NotifierSpec), *specs)
        notifiers = {each.name: each for each in given if isinstance(each, NotifierSpec)}
        secrets = self._vault.secrets
        return check_destinations([*notifiers.values()], secrets, caller.user, spec.notify)

    def _admit_declaration(
        self, admitted: Admitted, caller: Identity, specs: Sequence[Spec]
    ) -> None:
        def there_is(kind: str, name: str | None) -> bool:
            return (
                name is None
                or (kind, name) == ("queue", "default")
                or f"{kind}/{name}" in self._cluster.state.declarations
                or any((other.type, other.name) == (kind, name) for other in specs)
            )

        spec = admitted.spec
        if isinstance(spec, PriceSpec):
            admitted.warnings += self._check_price(spec, specs)
            if not there_is("pool", spec.pool):
                admitted.warnings.append(
                    f'there is no pool "{spec.pool}", so it prices nothing yet.'
                )
        elif isinstance(spec, GrantSpec) and not there_is("queue", spec.queue):
            admitted.warnings.append(f'there is no queue "{spec.queue}", so it grants nothing yet.')
        elif isinstance(spec, NotifierSpec) and spec.smtp_password_secret:
            password = {"smtp_password_secret": spec.smtp_password_secret}
            if missing := self._vault.missing(caller.user, password):
                raise Refused(*missing)
        elif isinstance(spec, OidcSpec) and spec.login and spec.login.client_secret:
            named = {"login.client_secret": spec.login.client_secret}
            if missing := self._vault.missing(caller.user, named):
                raise Refused(*missing)
        elif isinstance(spec, DatasetSpec):
            named = {
                f"sources.{place}.secrets.{variable}": name
                for place, source in enumerate(spec.sources)
                for variable, name in source.secrets.items()
            }
            if missing := self._vault.missing(caller.user, named):
                raise Refused(*missing)
            if named and spec.members is None:
                admitted.warnings.append(
                    'every member may read what your secrets fetch. Say who may in "members".'
                )
        elif isinstance(spec, BudgetSpec):
            if not there_is("queue", spec.queue):
                raise Refused(
                    Problem(f'there is no queue "{spec.queue}". Apply it first.', "queue")
                )
            secrets = {"webhook_secret": spec.webhook_secret} if spec.webhook_secret else {}
            if missing := self._vault.missing(caller.user, secrets):
                raise Refused(*missing)

    def _check_price(self, spec: PriceSpec, specs: Sequence[Spec]) -> list[str]:
        applied = {price.name: price for price in self._cluster.state.declared(PriceSpec)}
        together = applied | {s.name: s for s in specs if isinstance(s, PriceSpec)}
        for other in together.values() if spec.currency else ():
            if other.currency not in (None, spec.currency):
                message = f"price {other.name} is in {other.currency}. Use one currency for all."
                raise Refused(Problem(message, "currency"))
        # Editing only the amount in a file that has a `since` is the easy way to rewrite history.
        before = applied.get(spec.name, spec)
        edited = (before.price, before.cpu, before.memory) != (spec.price, spec.cpu, spec.memory)
        same_since = before.since == spec.since
        if edited and same_since and spec.since and parse_moment(spec.since, UTC) < time.time_ns():
            return [
                f"it changes statements back to {spec.since}. To keep them, apply the old price "
                'again, and then this one with a later "since".'
            ]
        return []


class PolicyDryRuns:
    """They have their own process, and run one at a time, so that none holds up a submission."""

    def __init__(self) -> None:
        self._gate, self._lock = PolicyAdmission(), asyncio.Lock()

    async def check(
        self,
        specs: Sequence[Spec],
        applied: Sequence[PolicySpec],
        cases: Sequence[Case],
        presets: Mapping[str, PresetSpec],
    ) -> PolicyCheck:
        async with self._lock:
            return await asyncio.to_thread(self._gate.trial, specs, applied, cases, presets)


def _filled(written: WorkloadSpec, reviewed: WorkloadSpec) -> set[str]:
    """A tier or a priority that a policy filled in is an admin's own doing."""
    return {f for f in ("tier", "priority") if getattr(written, f) != getattr(reviewed, f)}


def _worded(finding: Finding) -> str:
    return f"policy {finding.policy}: {finding.message}"
