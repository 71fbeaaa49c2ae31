"""The fields that make one spec into many jobs."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from math import prod
from typing import Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from tidelane.model.amounts import MAX_SPAN
from tidelane.model.specs.batch import array_indexes
from tidelane.model.specs.fields import Count, Range, Section, Text, Texts, Variable

Sweep = dict[Variable, Texts]


def format_indexes(indexes: Iterable[int]) -> str:
    """`3,7-9`, as `array_only` takes them."""
    runs = groupby(enumerate(sorted(indexes)), key=lambda pair: pair[1] - pair[0])
    spans = ([index for _, index in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


class ArrayFields(Section):
    array: Range | None = None
    """One job for each index of a range; a count n means `0..n-1`."""
    sweep: Sweep = Field(default_factory=dict)
    """Variables with their values, as `LR: [0.1, 0.01]`. Makes an array of every combination."""
    array_parallel: Count = 0
    """How many of the array run at once; 0 is no limit."""
    array_only: Text | None = None
    """Run only these of the array's indexes, such as `3,7-9`. `tidelane rerun` fills it in."""

    @field_validator("sweep")
    @classmethod
    def _is_a_grid(cls, sweep: Sweep, info: ValidationInfo) -> Sweep:
        if sweep and info.data.get("array"):
            raise ValueError("a sweep is an array already. Remove array, or sweep over a seed.")
        if empty := [name for name, values in sweep.items() if not values]:
            raise ValueError(f"{empty[0][:40]} has no values. Give it some, or remove it.")
        if prod(map(len, sweep.values())) > MAX_SPAN:
            raise ValueError(f"it has more than the limit of {MAX_SPAN} combinations. Split it.")
        return sweep

    @field_validator("array_only")
    @classmethod
    def _lists_indexes(cls, text: str) -> str:
        array_indexes(text)
        return text

    @model_validator(mode="after")
    def _picks_from_the_array(self) -> Self:
        if self.array_only and (strays := set(self.array_indexes()) - set(self.all_indexes())):
            raise ValueError(f"array_only has {min(strays)}, which is no index of its array.")
        return self

    def array_indexes(self) -> Sequence[int]:
        """Those that get a job, in order. Empty unless it is an array."""
        return array_indexes(self.array_only) if self.array_only else self.all_indexes()

    def all_indexes(self) -> Sequence[int]:
        if self.array is None:
            return range(prod(map(len, self.sweep.values())) if self.sweep else 0)
        first, last = self.array.min, self.array.max
        return range(last or 1) if first == last else range(first, last + 1)

    def sweep_values(self, index: int) -> dict[str, str]:
        """By the order of their names, the last varying fastest, since JSON may reorder keys."""
        chosen = {}
        for name in sorted(self.sweep, reverse=True):
            index, place = divmod(index, len(self.sweep[name]))
            chosen[name] = self.sweep[name][place]
        return dict(reversed(chosen.items()))
