"""Rules and sizes that an admin sets for everyone's work."""

from typing import Literal

from tidelane.model.specs.base import Spec


class PolicySpec(Spec):
    type: Literal["policy"] = "policy"


class PresetSpec(Spec):
    type: Literal["preset"] = "preset"


class BudgetSpec(Spec):
    type: Literal["budget"] = "budget"
