"""One subscription to the scheduler API, and the offers and task states that it has brought."""

import asyncio
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import aiohttp
import msgspec

from tidelane.host.daemon import race
from tidelane.model.errors import TidelaneError
from tidelane.pools.mesos.master import ANSWER_S, Json, Master, records

MISSED_HEARTBEATS = 5
REFUSE_S = 5.0


class FrameworkRemoved(TidelaneError):
    """It was torn down, or away for too long. Its tasks are gone and its id is spent."""


class Subscription:
    """It is not mended when it breaks: offers do not outlive it, and states are asked for anew."""

    def __init__(
        self, master: Master, response: aiohttp.ClientResponse, on_update: Callable[[Json], None]
    ) -> None:
        self._master, self._on_update = master, on_update
        self._stream_id = response.headers.get("Mesos-Stream-Id", "")
        self._silence_s = ANSWER_S
        self._news = asyncio.Event()
        self._answers: asyncio.Queue[tuple[str, Json]] = asyncio.Queue()
        self._marks: set[str] = set()
        self.framework_id = ""
        self.offers: dict[str, Json] = {}
        self.wants_offers = False
        self.failure: TidelaneError | None = None
        self._response = response
        self._task = asyncio.create_task(self._run())

    async def until(self, condition: Callable[[], object]) -> None:
        while not self.failure and not condition():
            await self._news.wait()
        if self.failure:
            raise self.failure

    async def call(self, kind: str, **body: Any) -> None:
        call = {"framework_id": {"value": self.framework_id}, "type": kind, kind.lower(): body}
        try:
            await self._master.send(call, self._stream_id)
        except TidelaneError as error:
            # Whatever it was, a new subscription voids the offers and finds the leader again.
            self._fail(error)
            raise

    async def reconcile(self, agents_by_task: Mapping[str, str], every: bool) -> None:
        """Returns when the master has said all that it can of these tasks, or of `every` one.

        Nothing ends its answers, but they come in order, and a task on an agent that never was
        is always answered for. So one is asked for last, as a mark.
        """
        self._marks.add(mark := f"mark-{secrets.token_hex(8)}")
        named = {**agents_by_task, mark: mark}
        if every:
            await self.call("RECONCILE", tasks=[])
        await self.call("RECONCILE", tasks=[task_reference(*each) for each in named.items()])
        try:
            async with asyncio.timeout(ANSWER_S):
                await self.until(lambda: mark not in self._marks)
        except TimeoutError:
            self._fail(failure := TidelaneError("the Mesos master does not tell its tasks' states"))
            raise failure from None

    def decline(self, offers: Iterable[Json]) -> None:
        if ids := [self.offers.pop(offer["id"]["value"])["id"] for offer in list(offers)]:
            filters = {"refuse_seconds": REFUSE_S if self.wants_offers else 0}
            self._answers.put_nowait(("DECLINE", {"offer_ids": ids, "filters": filters}))

    async def close(self) -> None:
        self._fail(TidelaneError("its subscription to Mesos was closed"))
        await asyncio.wait([self._task])

    def _fail(self, failure: TidelaneError) -> None:
        self.failure = self.failure or failure
        self._response.close()
        self._task.cancel()
        self._news.set()

    async def _run(self) -> None:
        failure = TidelaneError("the Mesos master ended the subscription")
        try:
            await race(self._listen(), self._answer())
        except TidelaneError as error:
            failure = error
        except TimeoutError:
            failure = TidelaneError("the Mesos master's heartbeats have stopped")
        except (aiohttp.ClientError, EOFError, msgspec.DecodeError) as error:
            failure = TidelaneError(f"the subscription to Mesos broke: {error}")
        finally:
            self._fail(failure)

    async def _listen(self) -> None:
        async with asyncio.timeout(self._silence_s) as silence:
            async for event in records(self._response.content):
                self._take_in(event["type"], event.get(event["type"].lower(), {}))
                silence.reschedule(asyncio.get_running_loop().time() + self._silence_s)
                self._news.set()
                self._news.clear()

    async def _answer(self) -> None:
        while True:
            kind, body = await self._answers.get()
            await self.call(kind, **body)

    def _take_in(self, kind: str, body: Json) -> None:
        match kind:
            case "SUBSCRIBED":
                self.framework_id = body["framework_id"]["value"]
                self._silence_s = MISSED_HEARTBEATS * body.get("heartbeat_interval_seconds", 15)
            case "OFFERS":
                self.offers |= {offer["id"]["value"]: offer for offer in body.get("offers", ())}
                if not self.wants_offers:
                    self.decline(self.offers.values())
            case "RESCIND":
                self.offers.pop(body["offer_id"]["value"], None)
            case "UPDATE" if body["status"]["task_id"]["value"] in self._marks:
                self._marks.remove(body["status"]["task_id"]["value"])
            case "UPDATE":
                self._on_update(status := body["status"])
                if status.get("uuid"):
                    receipt = {key: status[key] for key in ("agent_id", "task_id", "uuid")}
                    self._answers.put_nowait(("ACKNOWLEDGE", receipt))
            case "ERROR":
                removed = "has been removed" in body["message"]
                error = FrameworkRemoved if removed else TidelaneError
                raise error(f"Mesos ended the subscription: {body['message']}")


def task_reference(task: str, agent: str) -> Json:
    return {"task_id": {"value": task}} | ({"agent_id": {"value": agent}} if agent else {})
