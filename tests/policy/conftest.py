import textwrap

import pytest

from tidelane.formats.yaml_tree import read_trees
from tidelane.model.identity import Identity, Role
from tidelane.model.specs.parsing import parse_spec
from tidelane.policy.admission import Case, PolicyAdmission
from tidelane.policy.presets import presets_for
from tidelane.policy.reading import rules_of


class Rulebook:
    """Policies that have passed the checks of `apply`."""

    def __init__(self, gate, policies):
        documents = []
        for policy in policies:
            if isinstance(policy, str):
                documents += (tree.data for tree in read_trees(textwrap.dedent(policy), "test"))
            else:
                documents.append({"type": "policy", "name": f"p{len(documents)}", **policy})
        specs = list(map(parse_spec, documents))
        self.warnings = [text for texts in gate.vet(specs, []).values() for text in texts]
        self._gate, self._rules = gate, rules_of(specs)

    def review(self, owner="ada", groups=(), **fields):
        spec = parse_spec({"type": "job", "name": "train", "run": "true", **fields})
        case = Case(Identity(owner, Role.MEMBER, groups), spec)
        return self._gate.review(case, self._rules, presets_for([], []))

    def actions(self, **fields):
        return [finding.action for finding in self.review(**fields)[1]]

    def messages(self, **fields):
        return [finding.message for finding in self.review(**fields)[1]]


@pytest.fixture(scope="package")
def rulebook():
    gate = PolicyAdmission()
    return lambda *policies: Rulebook(gate, policies)
