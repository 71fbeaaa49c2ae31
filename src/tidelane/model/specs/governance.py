"""Rules and sizes that an admin sets for everyone's work."""

import warnings
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from tidelane.model.specs.base import Spec
from tidelane.model.specs.fields import Count, GpuAmount, Mebibytes, Milli, Name, Range, Text

Action = Literal["refuse", "warn", "audit"]

# The field hides a deprecated method of pydantic's, which nothing calls.
warnings.filterwarnings("ignore", 'Field name "validate" in "PolicySpec"')


class PolicySpec(Spec):
    type: Literal["policy"] = "policy"
    when: Text | None = None
    """A CEL condition: the rule is only for workloads that meet it."""
    validate: Text | None = None  # type: ignore[assignment]
    """A CEL condition over `workload` that must hold."""
    message: Text | None = None
    """What to tell the owner of a workload that does not meet it."""
    action: Action = "refuse"
    """What follows if it does not hold. `audit` only writes to the audit log."""
    defaults: dict[Text, Any] = Field(default_factory=dict)
    """Values for fields that a workload leaves out."""
    manifest: dict[str, Any] | None = None
    """A ValidatingAdmissionPolicy, its binding or a Kyverno policy, in place of the above."""

    @model_validator(mode="after")
    def _is_one_kind_of_rule(self) -> Self:
        if self.manifest is None and not (self.validate or self.defaults):
            raise ValueError('it does nothing. Add "validate" or "defaults".')
        if self.manifest is not None and self.model_fields_set - {"type", "name", "manifest"}:
            raise ValueError("a manifest is a whole policy. Put other rules in another.")
        return self


def policy_of_manifest(data: Mapping[str, Any]) -> Mapping[str, Any]:
    """A Kubernetes policy as the spec that holds it. Anything else comes back as it is."""
    kind, metadata = data.get("kind"), data.get("metadata")
    if "type" in data or not (isinstance(kind, str) and "Policy" in kind):
        return data
    metadata = metadata if isinstance(metadata, Mapping) else {}
    name = metadata.get("name")
    # Kubernetes lets a binding have its policy's name, and each namespace its own Policy.
    suffix = "binding" if kind.endswith("Binding") else metadata.get("namespace")
    name = f"{name}@{suffix}" if name and suffix else name
    return {"type": "policy", "name": name, "manifest": dict(data)}


class PresetSpec(Spec):
    """Values for the fields that a workload leaves out, if it names this as its `preset`."""

    type: Literal["preset"] = "preset"
    description: Text | None = None
    gpu: GpuAmount | None = None
    gpu_memory: Mebibytes | None = None
    cpu: Milli | None = None
    memory: Mebibytes | None = None
    nodes: Range | None = None
    image: Text | None = None
    env: dict[Text, Text] | None = None
    selector: dict[Text, Text] | None = None
    resources: dict[Name, Count] | None = None
