"""The free resources of one node, as a value, and the arithmetic of booking them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from tidelane.model.hardware import PASSTHROUGH, Counts, Hardware, model_words
from tidelane.model.records import Allocation, Workload
from tidelane.model.shape import Shape, Sharing
from tidelane.model.states import EVERYTHING, NOTHING, Held
from tidelane.model.units import WHOLE_GPU

RESERVE_PERCENT = 10
"""Kept back from a default share of a card, for residues and small foreign processes."""
MAX_RESIDUE_MIB = 3584
"""What an offloaded PyTorch trainer leaves on an H100: its CUDA context and library buffers."""
SMALL_JOBS = "small-jobs"
"""A named resource that every node has, of which work that books next to nothing takes one."""
DEFAULT_SMALL_JOBS = 110
"""As many as Kubernetes allows pods."""


class Card(NamedTuple):
    """What is free on one device, or what one allocation takes of it."""

    job_milli: int
    replica_milli: int
    unclaimed_mib: int
    """Counts default shares in full, so that only residues can move into the reserve."""
    spare_mib: int
    """Counts what may really be there: grants, residues and foreign processes."""
    sleeper_mib: int
    """Memory for residues, so that any one sleeping replica can wake beside the others."""
    colocated_milli: int
    """As `replica_milli`, but counts only colocated replicas."""

    @property
    def is_mixed(self) -> bool:
        """Whether other work has the time that colocated replicas leave free for their bursts."""
        return self.replica_milli < self.colocated_milli < WHOLE_GPU


class Free(NamedTuple):
    cards: tuple[Card, ...]
    cpu_milli: int
    memory_mib: int
    resources: Counts
    """The first is `SMALL_JOBS`."""


class Placement(NamedTuple):
    """Where one member of a gang goes."""

    node: str
    devices: tuple[int, ...]


UNUSABLE = Card(0, 0, 0, 0, 0, 0)


def colocates(workload: Workload) -> bool:
    """Whether its replicas may share a card with those of other services."""
    shape = workload.shape
    if shape.sharing is not Sharing.BURSTS or not shape.gpu_memory_mib:
        return False
    return shape.gpus == 1 and shape.milli == WHOLE_GPU and workload.service.share_gpu


def booked_shape(workload: Workload) -> Shape:
    """What its allocations take. A search for room asks for more: a card with no other replica."""
    return replace(workload.shape, colocated=True) if colocates(workload) else workload.shape


def residue_mib(card_mib: int) -> int:
    return min(MAX_RESIDUE_MIB, card_mib * RESERVE_PERCENT // 200)


def grant_mib(shape: Shape, card_mib: int) -> int:
    """The memory that an allocation may really use on a card."""
    claim = shape.share_of(card_mib)[1]
    return claim if shape.gpu_memory_mib else claim - claim * RESERVE_PERCENT // 100


@lru_cache(maxsize=1024)
def all_free(hardware: Hardware) -> Free:
    cards = tuple(
        UNUSABLE
        if not device.usable
        else Card(
            WHOLE_GPU,
            WHOLE_GPU,
            device.memory_mib,
            device.memory_mib - device.foreign_mib,
            device.memory_mib * RESERVE_PERCENT // 100 + residue_mib(device.memory_mib),
            WHOLE_GPU,
        )
        for device in hardware.devices
    )
    resources = tuple(({SMALL_JOBS: DEFAULT_SMALL_JOBS} | dict(hardware.resources)).items())
    return Free(cards, hardware.cpu_milli, hardware.memory_mib, resources)


def named_resources(shape: Shape) -> Counts:
    """Work is small if neither cores nor GPUs put a useful bound on how much of it a node holds."""
    if shape.gpus * shape.milli >= 20 or shape.cpu_milli >= 250 or shape.gpu_memory_mib >= 1024:
        return shape.resources
    return tuple(({SMALL_JOBS: 1} | dict(shape.resources)).items())


@lru_cache(maxsize=16_384)
def need(shape: Shape, card_mib: int, held: Held = EVERYTHING) -> Card:
    milli, claim = shape.exclusive_milli(card_mib), shape.share_of(card_mib)[1]
    grant = grant_mib(shape, card_mib)
    residue = (
        min(grant, residue_mib(card_mib)) if held.offload_memory and not held.gpu_memory else 0
    )
    return Card(
        milli if held.compute and shape.sharing is not Sharing.BURSTS else 0,
        milli if held.compute and shape.sharing is not Sharing.YIELDS else 0,
        claim if held.gpu_memory else 0,
        grant if held.gpu_memory else residue,
        residue,
        milli if held.compute and shape.colocated else 0,
    )


@lru_cache(maxsize=16_384)
def accepts(models: tuple[str, ...], model: str) -> bool:
    """Whether a request for these models may have this one. A slice has to be asked for.

    A GPU that is passed through to virtual machines has to be asked for by its whole name.
    """
    if model.endswith(PASSTHROUGH):
        return model.upper() in models
    words = model_words(model)
    return not words.isdisjoint(models) if models else "MIG" not in words


@lru_cache(maxsize=16_384)
def counts_as(quota_key: str, model: str) -> bool:
    """Whether a quota for that model covers this one, whoever may use it."""
    return quota_key in model_words(model)


@lru_cache(maxsize=65_536)
def _card_after(card: Card, shape: Shape, card_mib: int, held: Held, times: int) -> Card:
    """Equal results are one object, which makes them quick to compare and small to keep."""
    return _less(card, need(shape, card_mib, held), times)


def _less(card: Card, taken: Card, times: int = 1) -> Card:
    return Card(*(have - part * times for have, part in zip(card, taken, strict=True)))


def take(
    free: Free,
    hardware: Hardware,
    shape: Shape,
    devices: tuple[int, ...],
    held: Held = EVERYTHING,
    times: int = 1,
    state_mib: int = 0,
    pinned_mib: int = 0,
) -> Free:
    """What is left after booking; `times=-1` gives the booking back."""
    if held is NOTHING:
        return free
    cards, memory_mib, resources = list(free.cards), shape.memory_mib, free.resources
    for index in devices:
        card_mib = hardware.devices[index].memory_mib
        cards[index] = _card_after(cards[index], shape, card_mib, held, times)
    if held.offload_memory:
        grants = (grant_mib(shape, hardware.devices[index].memory_mib) for index in devices)
        pinned_mib = max(pinned_mib, state_mib or sum(grants))
    memory_mib += pinned_mib
    if wanted := dict(named_resources(shape)):
        resources = tuple((name, n - wanted.get(name, 0) * times) for name, n in resources)
    cpu_milli = free.cpu_milli - shape.cpu_milli * times
    return Free(tuple(cards), cpu_milli, free.memory_mib - memory_mib * times, resources)


def book(
    free: Free, hardware: Hardware, allocation: Allocation, held: Held, times: int = 1
) -> Free:
    sizes = allocation.state_mib, allocation.pinned_mib
    return take(free, hardware, allocation.shape, allocation.devices, held, times, *sizes)


def host_fits(free: Free, shape: Shape) -> bool:
    if 0 < shape.cpu_milli > free.cpu_milli or 0 < shape.memory_mib > free.memory_mib:
        return False
    wanted = named_resources(shape)
    return not wanted or all(dict(free.resources).get(name, 0) >= n for name, n in wanted)


@lru_cache(maxsize=16_384)
def _needs(hardware: Hardware, shape: Shape) -> tuple[Card | None, ...]:
    """What the shape would take of each device, or None where the device will not do."""
    return tuple(
        need(shape, d.memory_mib) if d.usable and accepts(shape.models, d.model) else None
        for d in hardware.devices
    )


def usable_devices(free: Free, hardware: Hardware, shape: Shape) -> list[int]:
    """The devices that could each take one of the shape's GPUs."""
    cards = free.cards
    return [
        index
        for index, wanted in enumerate(_needs(hardware, shape))
        if wanted
        and (card := cards[index])[2] >= wanted[2]
        and card[0] >= wanted[0] and card[1] >= wanted[1] and card[3] >= wanted[3]
        and not (0 < wanted[1] < WHOLE_GPU and _less(card, wanted).is_mixed)
    ]  # fmt: skip


def fits(free: Free, hardware: Hardware, shape: Shape) -> bool:
    if not host_fits(free, shape):
        return False
    return not shape.gpus or len(usable_devices(free, hardware, shape)) >= shape.gpus


def overdraws(before: Free, after: Free) -> bool:
    """Whether a booking took something that was not there."""
    if _goes_negative(before[1:3], after[1:3]):
        return True
    for was, now in zip(before.cards, after.cards, strict=True):
        if was is now:
            continue
        if _goes_negative(was, now) or (now.replica_milli < was.replica_milli and now.is_mixed):
            return True
    return before.resources is not after.resources and _goes_negative(
        [0, *(n for _, n in before.resources)], [0, *(n for _, n in after.resources)]
    )


def _goes_negative(was: Sequence[int], now: Sequence[int]) -> bool:
    return min(now) < 0 and any(b < 0 and b < a for a, b in zip(was, now, strict=True))


def min_free(a: Free, b: Free) -> Free:
    if a == b:
        return a
    return Free(
        tuple(
            x if x == y else Card(*map(min, x, y)) for x, y in zip(a.cards, b.cards, strict=True)
        ),
        min(a.cpu_milli, b.cpu_milli),
        min(a.memory_mib, b.memory_mib),
        tuple(map(min, a.resources, b.resources)),
    )
