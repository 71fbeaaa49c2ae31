"""Why pods wait, as events, which `kubectl describe` shows."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from tidelane.pools.kubernetes.client.api import Api, ApiError
from tidelane.pools.kubernetes.client.objects import NAMESPACES, Pod

SWEEP_S = 1.0
MAX_PER_SWEEP = 20
FIRST_AFTER_S = 1.0
"""Most pods are placed sooner than this, and cost no event."""
CHANGED_AFTER_S = 10.0
REPEAT_AFTER_S = 1800.0
"""Kubernetes forgets an event after an hour."""
MAX_MESSAGE = 1000


@dataclass
class _Wait:
    pod: Pod
    reason: Callable[[], str]
    due_s: float
    recorded: str = ""
    recorded_s: float = 0


class PendingEvents:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._waits: dict[str, _Wait] = {}

    def waits(self, pod: Pod, reason: Callable[[], str]) -> None:
        """The reason is asked for only when it is about to be recorded."""
        due_s = time.monotonic() + FIRST_AFTER_S
        wait = self._waits.setdefault(pod.uid, _Wait(pod, reason, due_s))
        wait.reason = reason

    def forget(self, pod: Pod) -> None:
        self._waits.pop(pod.uid, None)

    async def record(self, pod: Pod, reason: str, message: str, kind: str = "Normal") -> bool:
        now, metadata = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"), pod.metadata
        about = {"kind": "Pod", "namespace": metadata.namespace, "name": pod.name, "uid": pod.uid}
        event = {
            "metadata": {"generateName": f"{pod.name[:200]}-"},
            "involvedObject": about,
            "type": kind,
            "reason": reason,
            "message": message[:MAX_MESSAGE],
            "source": {"component": "tidelane"},
            "firstTimestamp": now,
            "lastTimestamp": now,
        }
        with suppress(ApiError):
            await self._api.call("POST", f"{NAMESPACES}/{metadata.namespace}/events", event)
            return True
        return False

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_S)
            now_s = time.monotonic()
            due = (wait for wait in self._waits.values() if wait.due_s <= now_s)
            for wait in sorted(due, key=lambda wait: wait.due_s)[:MAX_PER_SWEEP]:
                reason = wait.reason() if wait.pod.uid in self._waits else ""
                changed = reason != wait.recorded or now_s - wait.recorded_s > REPEAT_AFTER_S
                if reason and changed and await self.record(wait.pod, "Waiting", reason):
                    wait.recorded, wait.recorded_s, wait.due_s = (
                        reason,
                        now_s,
                        now_s + CHANGED_AFTER_S,
                    )
                else:
                    wait.due_s = now_s + SWEEP_S
