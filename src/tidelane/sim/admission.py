"""A scenario's presets and policies, applied to its workloads as a server would apply them."""

from collections.abc import Sequence

from tidelane.model.errors import Problem, Refused
from tidelane.model.identity import Identity, Role
from tidelane.model.specs.base import Spec
from tidelane.model.specs.governance import PresetSpec
from tidelane.model.specs.workloads import WorkloadSpec
from tidelane.policy.admission import Case, PolicyAdmission, in_force
from tidelane.policy.presets import presets_for
from tidelane.policy.reading import rules_of
from tidelane.sim.arrivals import Arrival


class Admission:
    def __init__(self, specs: Sequence[Spec]) -> None:
        self._presets = presets_for((s for s in specs if isinstance(s, PresetSpec)), fleet=())
        self._rules, self._policies = rules_of(in_force((), specs)), PolicyAdmission()
        self._admitted: dict[tuple[int, str], tuple[WorkloadSpec, WorkloadSpec]] = {}
        """Specs before and after, by identity and owner, since equal jobs of a trace share one."""

    def admit(self, arrival: Arrival) -> Arrival:
        """With its defaults filled in. Raises `Refused` if a policy would refuse it."""
        if not (self._rules or arrival.spec.preset):
            return arrival
        if (key := (id(arrival.spec), arrival.owner)) not in self._admitted:
            case = Case(Identity(arrival.owner, Role.MEMBER), arrival.spec)
            spec, findings = self._policies.review(case, self._rules, self._presets)
            for finding in findings:
                if finding.action == "refuse":
                    cause = finding.message.rstrip(".")
                    message = (
                        f"policy {finding.policy} refuses {arrival.name}: {cause}. "
                        "Change it, or leave the policy out of the scenario."
                    )
                    raise Refused(Problem(message))
            self._admitted[key] = arrival.spec, spec
        return arrival._replace(spec=self._admitted[key][1])
