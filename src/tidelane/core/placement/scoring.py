"""A class of nodes that are alike and have the same room free, and its price for each shape."""

from typing import NamedTuple

from tidelane.core.placement.waste import Waste, WasteModel
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.resources import Card, Free, all_free, host_fits, need, usable_devices
from tidelane.model.hardware import Hardware
from tidelane.model.shape import Shape, Sharing
from tidelane.model.units import WHOLE_GPU

# Prices are in milli-GPUs of expected waste.
TIGHTNESS = 1e-4
"""Breaks ties toward the fuller node."""
SHARING = 2 * WHOLE_GPU
"""A job and a replica share a card only when no card is idle: each request would pause the job."""
CONTENTION = 4 * WHOLE_GPU
BORROWED_NODE = 100 * WHOLE_GPU
"""Own nodes fill first, then prepaid and cheap ones, so that the dearest can go back."""


class NodeKind:
    """What stays the same about a node, without what tells it from its like."""

    def __init__(self, hardware: Hardware, expires_ns: int, borrowed: float) -> None:
        self.hardware, self.expires_ns, self.borrowed = hardware, expires_ns, borrowed
        self.model = hardware.devices[0].model if hardware.devices else ""
        self.uniform = len(set(hardware.devices)) <= 1
        self.empty = all_free(hardware)
        self.family = (self.model, len(hardware.devices), hardware.cpu_milli)
        """Nodes that differ only by a few MiB of memory can stand in for each other."""


class Score(NamedTuple):
    price: float
    card: Card | None
    """For one GPU, the state of the card to take."""
    milli: int
    """What it would count against a quota."""
    shared: bool


class NodeClass:
    __slots__ = ("_sums", "free", "free_milli", "hot", "infos", "kind", "number", "scores", "whole")

    def __init__(self, number: int, kind: NodeKind, free: Free, hot: int) -> None:
        self.number, self.kind, self.free, self.hot = number, kind, free, hot
        self.infos: dict[str, NodeInfo] = {}
        self.scores: dict[Shape, Score | None] = {}
        self.free_milli = sum([card[0] for card in free.cards if card[0] > 0])
        self.whole = len(free.cards) > 1 and self.free_milli == len(free.cards) * WHOLE_GPU
        self._sums: tuple[int, float, float, int, float] | None = None

    def forget_prices(self) -> None:
        self.scores.clear()
        self._sums = None

    def score(self, shape: Shape, waste: Waste) -> Score | None:
        if shape not in self.scores:
            self.scores[shape] = self._best(shape, waste)
        return self.scores[shape]

    def _best(self, shape: Shape, waste: Waste) -> Score | None:
        free, kind = self.free, self.kind
        too_full = shape.gpus * shape.milli > self.free_milli
        if (too_full and shape.sharing is not Sharing.BURSTS) or not host_fits(free, shape):
            return None
        usable = usable_devices(free, kind.hardware, shape) if shape.gpus else []
        if len(usable) < shape.gpus:
            return None
        extra = BORROWED_NODE * kind.borrowed
        if shape.gpus and len(usable) - self.hot < shape.gpus:
            extra += CONTENTION
        waste_model = waste.on(kind.model)
        if shape.gpus == 1:
            options = [[index] for index in {free.cards[i]: i for i in usable}.values()]
        else:
            usable.sort(key=lambda index: shares_with(free.cards[index], shape))
            options = [usable[: shape.gpus]]
        scores = [self._priced(shape, devices, waste_model, extra) for devices in options]
        return min(scores, key=lambda score: score.price)

    def _priced(
        self, shape: Shape, indexes: list[int], waste_model: WasteModel, extra: float
    ) -> Score:
        total, slivers, usable, whole, before = self._sums or self._add_up(waste_model)
        free, devices, table = self.free, self.kind.hardware.devices, waste_model.cards
        milli = shared = 0
        card = None
        for index in indexes:
            card, card_mib = free.cards[index], devices[index].memory_mib
            taken = need(shape, card_mib)
            was = _share(card[0], card[2], card_mib)
            left = _share(card[0] - taken[0], card[2] - taken[2], card_mib)
            total += left - was
            slivers += table[left][0] - table[was][0]
            usable += table[left][1] - table[was][1]
            whole -= was == WHOLE_GPU
            milli += max(taken[0], taken[1])
            shared += shares_with(card, shape)
        cpu, memory = free.cpu_milli - shape.cpu_milli, free.memory_mib - shape.memory_mib
        after = waste_model.waste(total, slivers, usable, whole, cpu, memory)
        price = after - before + TIGHTNESS * total + SHARING * shared + extra
        return Score(round(price, 6), card if shape.gpus == 1 else None, milli, shared > 0)

    def _add_up(self, waste_model: WasteModel) -> tuple[int, float, float, int, float]:
        total, slivers, usable, whole = 0, 0.0, 0.0, 0
        for card, device in zip(self.free.cards, self.kind.hardware.devices, strict=True):
            if share := _share(card[0], card[2], device.memory_mib):
                total += share
                slivers += waste_model.cards[share][0]
                usable += waste_model.cards[share][1]
                whole += share == WHOLE_GPU
        cpu, memory = self.free.cpu_milli, self.free.memory_mib
        waste = waste_model.waste(total, slivers, usable, whole, cpu, memory)
        self._sums = total, slivers, usable, whole, waste
        return self._sums


def shares_with(card: Card, shape: Shape) -> bool:
    """Whether the shape would be a job beside a replica on this card, or a replica beside a job."""
    return card[0] < card[1] if shape.sharing is Sharing.BURSTS else card[1] < card[0]


def _share(job_milli: int, unclaimed_mib: int, card_mib: int) -> int:
    by_memory = unclaimed_mib * WHOLE_GPU // card_mib
    share = job_milli if job_milli < by_memory else by_memory
    return share if share > 0 else 0
