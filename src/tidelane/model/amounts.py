"""Spec values with a syntax of their own: `H100|H200:8` and `1..8`."""

import re

from msgspec import Struct

from tidelane.model.units import WHOLE_GPU, format_milli, parse_milli

MAX_GPUS_PER_NODE = 1024
MAX_SPAN = 100_000


class Gpus(Struct, frozen=True):
    """So much of any one of these models. No model means any."""

    milli: int
    models: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Gpus":
        names, colon, amount = text.strip().rpartition(":")
        if not colon and re.match(r"[A-Za-z]|.*\|", amount):
            names, amount = amount, "1"
        models = tuple(name.strip().upper() for name in names.split("|") if name.strip())
        if not all(re.fullmatch(r"[\w .+-]{1,64}", model) for model in models):
            raise ValueError(f"{text!r} is not a GPU request. Write 8, 0.5, H100:8 or H100|H200:8.")
        milli = parse_milli(amount)
        if milli > WHOLE_GPU and milli % WHOLE_GPU:
            raise ValueError(f"{amount} mixes whole GPUs and a fraction. Ask for one or the other.")
        if milli > MAX_GPUS_PER_NODE * WHOLE_GPU:
            raise ValueError(f"{amount} is above the limit of {MAX_GPUS_PER_NODE} GPUs per node.")
        return cls(milli, models)

    @property
    def count(self) -> int:
        """How many devices it touches."""
        return -(-self.milli // WHOLE_GPU)

    def written(self) -> str | int | float:
        amount = format_milli(self.milli)
        return f"{'|'.join(self.models)}:{amount}" if self.models else amount


class Span(Struct, frozen=True):
    """A range of counts, both ends included."""

    min: int
    max: int

    @classmethod
    def parse(cls, text: str) -> "Span":
        if not (match := re.fullmatch(r"\s*(\d{1,9})(?:\s*\.\.\s*(\d{1,9}))?\s*", text)):
            raise ValueError(f"{text!r} is not a count or a range. Write 2 or 1..8.")
        low, high = int(match[1]), int(match[2] or match[1])
        if low > high:
            raise ValueError(f"{text!r} runs backwards. Write {high}..{low}.")
        if high > MAX_SPAN:
            raise ValueError(f"{text!r} is above the limit of {MAX_SPAN}.")
        return cls(low, high)

    def written(self) -> str | int:
        return self.min if self.min == self.max else f"{self.min}..{self.max}"
