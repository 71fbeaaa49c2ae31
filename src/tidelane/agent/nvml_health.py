"""Which NVIDIA cards should take no work."""

from collections.abc import Callable, Sequence
from typing import Any

import pynvml

FATAL_XIDS = {
    48: "an uncorrectable memory error",
    62: "a halted micro-controller",
    64: "a failure to remap bad memory",
    74: "an NVLink error",
    79: "it has fallen off the bus",
    95: "a memory error that was not contained",
    119: "its firmware does not answer",
    120: "a firmware error",
    140: "a memory error that it could not recover from",
}
"""Most other Xids come from a program's own bug, which must not cost the cluster a card."""
_EVENTS_AT_A_TIME = 64


def asked(question: Callable[..., Any], *arguments: Any) -> Any:
    """None where this card, driver or user gets no answer."""
    try:
        return question(*arguments)
    except pynvml.NVMLError:
        return None


class Health:
    def __init__(self, cards: Sequence[Any]) -> None:
        self._cards = cards
        self._uuids = [pynvml.nvmlDeviceGetUUID(card) for card in cards]
        self._xids: dict[str, int] = {}
        """Kept until the agent restarts, as it has to for the card to be reset."""
        self._events = asked(pynvml.nvmlEventSetCreate)
        for card in cards if self._events else ():
            kind = pynvml.nvmlEventTypeXidCriticalError
            asked(pynvml.nvmlDeviceRegisterEvents, card, kind, self._events)

    def faults(self) -> list[str]:
        """For each card, why it should take no work; empty if it is healthy."""
        for _ in range(_EVENTS_AT_A_TIME if self._events else 0):
            if (event := asked(pynvml.nvmlEventSetWait, self._events, 0)) is None:
                break
            if event.eventData in FATAL_XIDS:
                self._xids[asked(pynvml.nvmlDeviceGetUUID, event.device)] = event.eventData
        return [
            f"Xid {xid}: {FATAL_XIDS[xid]}" if (xid := self._xids.get(uuid)) else _fault(card)
            for card, uuid in zip(self._cards, self._uuids, strict=True)
        ]


def _fault(card: Any) -> str:
    try:
        pynvml.nvmlDeviceGetMemoryInfo(card)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            return FATAL_XIDS[79]
        if error.value == pynvml.NVML_ERROR_RESET_REQUIRED:
            return "it needs a reset"
    _, _, pending, failed = asked(pynvml.nvmlDeviceGetRemappedRows, card) or (0, 0, 0, 0)
    if failed:
        return "it has no spare memory left for its bad rows"
    if pending or asked(pynvml.nvmlDeviceGetRetiredPagesPendingStatus, card):
        return "it needs a reset to retire bad memory"
    return ""
