"""Ordered sets of ids by key. A `set` of strings would iterate differently in each run."""

from collections.abc import Callable, Collection, Hashable
from itertools import islice
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class Grouping(Generic[K]):
    def __init__(self) -> None:
        self.groups: dict[K, dict[str, None]] = {}

    def __getitem__(self, key: K) -> Collection[str]:
        return self.groups.get(key, ())

    def first(self, key: K, count: int) -> list[str]:
        return list(islice(self[key], count))

    def sort(self, key: Callable[[str], int]) -> None:
        self.groups = {k: dict.fromkeys(sorted(group, key=key)) for k, group in self.groups.items()}

    def set(self, key: K, member: str, belongs: bool) -> None:
        (self.add if belongs else self.discard)(key, member)

    def add(self, key: K, member: str) -> None:
        self.groups.setdefault(key, {})[member] = None

    def discard(self, key: K, member: str) -> None:
        if group := self.groups.get(key):
            group.pop(member, None)
            if not group:
                del self.groups[key]
