"""Ordered sets of ids by key. A `set` of strings would iterate differently in each run."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class Grouping(Generic[K]):
    def __init__(self) -> None:
        self.groups: dict[K, dict[str, None]] = {}

    def __getitem__(self, key: K) -> Iterable[str]:
        return self.groups.get(key, ())

    def add(self, key: K, member: str) -> None:
        self.groups.setdefault(key, {})[member] = None

    def discard(self, key: K, member: str) -> None:
        if group := self.groups.get(key):
            group.pop(member, None)
            if not group:
                del self.groups[key]
