"""Which of a node's devices to take: the best linked, leaving the best linked behind."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import combinations
from math import comb

from tidelane.core.placement.scoring import shares_with
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.resources import Card, Free, Placement, usable_devices
from tidelane.model.hardware import Matrix
from tidelane.model.shape import Shape

MAX_GROUPS_TRIED = 512


def placement_on(info: NodeInfo, free: Free, shape: Shape, card: Card | None = None) -> Placement:
    """`card` is the state of the one card to take, where packing has chosen it."""
    if not shape.gpus:
        return Placement(info.node.id, ())
    usable, cards = usable_devices(free, info.node.hardware, shape), free.cards
    if info.hot:
        usable = _preferring([i for i in usable if i not in info.hot], usable, shape.gpus)
    if shape.gpus == 1:
        if card is None or all(cards[index] != card for index in usable):
            card = min((cards[i] for i in usable), key=lambda c: (shares_with(c, shape), c))
        usable = [index for index in usable if cards[index] == card]
    elif len(usable) > shape.gpus:
        alone = [index for index in usable if not shares_with(cards[index], shape)]
        usable = _preferring(alone, usable, shape.gpus)
    if len(usable) == shape.gpus or not info.closeness:
        return Placement(info.node.id, tuple(usable[: shape.gpus]))
    return Placement(info.node.id, best_group(info.closeness, tuple(usable), shape.gpus))


@lru_cache(maxsize=8192)
def best_group(closeness: Matrix, usable: tuple[int, ...], count: int) -> tuple[int, ...]:
    """A collective runs at the pace of its worst link, so that comes before the sum."""

    def links(group: Iterable[int]) -> list[int]:
        return [closeness[a][b] for a, b in combinations(group, 2)]

    def merit(group: tuple[int, ...]) -> tuple[int, int, int]:
        inside = links(group)
        left = links(index for index in usable if index not in group)
        return min(inside, default=0), sum(inside), sum(link * link for link in left)

    if comb(len(usable), count) <= MAX_GROUPS_TRIED:
        return max(combinations(usable, count), key=merit)
    return max((_grown(closeness, usable, seed, count) for seed in usable[:32]), key=merit)


def _grown(closeness: Matrix, usable: tuple[int, ...], seed: int, count: int) -> tuple[int, ...]:
    group, pull = [seed], {index: closeness[seed][index] for index in usable if index != seed}
    while len(group) < count:
        group.append(nearest := max(pull, key=pull.__getitem__))
        pull = {i: total + closeness[nearest][i] for i, total in pull.items() if i != nearest}
    return tuple(sorted(group))


def _preferring(better: list[int], usable: list[int], count: int) -> list[int]:
    return better if len(better) >= count else usable
