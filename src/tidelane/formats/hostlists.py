"""Slurm's short form for many names: `gpu[01-04,07],login`."""

import re
from collections.abc import Sequence
from itertools import groupby, product
from math import prod

MAX_HOSTS = 100_000
_NAME = re.compile(r"(?:[^\[\],\s]|\[[\d,-]+\])+")


def expand(text: str) -> list[str]:
    """Raises `ValueError`."""
    hosts: list[str] = []
    if _NAME.sub("", text).strip(", "):
        raise ValueError(f"{text[:60]!r} is not a list of hosts. Write it like gpu[01-04,07].")
    for name in _NAME.findall(text):
        parts = re.split(r"\[(.*?)\]", name)
        choices = [_numbers(part) if place % 2 else [part] for place, part in enumerate(parts)]
        _check_size(len(hosts) + prod(map(len, choices)))
        hosts += map("".join, product(*choices))
    return hosts


def compress(hosts: Sequence[str]) -> str:
    """Names that count up after a last dash become a range."""
    short = []
    for stem, names in groupby(hosts, lambda host: re.sub(r"(?<=-)(?:0|[1-9]\d{0,5})\Z", "", host)):
        ends = [name.removeprefix(stem) for name in names]
        if not all(ends):
            short += [stem + end for end in ends]
            continue
        runs = groupby(enumerate(map(int, ends)), lambda pair: pair[1] - pair[0])
        spans = ([number for _, number in run] for _, run in runs)
        short.append(f"{stem}[{','.join(f'{span[0]}-{span[-1]}' for span in spans)}]")
    return ",".join(short)


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        match = re.fullmatch(r"(\d{1,12})(?:-(\d{1,12}))?", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"[{part[:30]}] is not a range. Write it like [01-04].")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        _check_size(len(numbers) + len(span))
        numbers += (str(number).zfill(len(match[1])) for number in span)
    return numbers


def _check_size(count: int) -> None:
    if count > MAX_HOSTS:
        raise ValueError(f"it is above the limit of {MAX_HOSTS} hosts. Check its ranges.")
