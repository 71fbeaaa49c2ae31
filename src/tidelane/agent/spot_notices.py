"""Hearing that a cloud is about to take this machine away, where it tells only the machine."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable
from email.utils import parsedate_to_datetime

import aiohttp
import msgspec

from tidelane.model.errors import Refused
from tidelane.model.units import MINUTE, NEVER, SECOND

log = logging.getLogger(__name__)

METADATA_URL = "http://169.254.169.254"
LOOK_EVERY_S = 1.0
ANSWER_S = 150.0
"""Azure switches Scheduled Events on at the first call, which can take two minutes."""
GCE_PREEMPTION_NS = 2 * MINUTE
"""What a pool asks for its Spot VMs. Other VMs begin to shut down at once."""
GCE_MAINTENANCE_NS = 30 * MINUTE
"""Half of the hour that a machine with GPUs gets, in case the notice was seen late."""

Reader = Callable[[aiohttp.ClientSession], Awaitable[int]]
"""Asks the metadata service when the machine will go, which is `NEVER` without a notice."""


class _ScheduledEvent(msgspec.Struct, rename="pascal"):
    event_type: str
    resources: list[str]
    not_before: str = ""
    """Empty once it has begun."""

    def begins_ns(self) -> int:
        begins_s = parsedate_to_datetime(self.not_before).timestamp() if self.not_before else 0
        return int(begins_s * SECOND)


class _ScheduledEvents(msgspec.Struct, rename="pascal"):
    events: list[_ScheduledEvent]


async def _azure(metadata: aiohttp.ClientSession) -> int:
    """The machines of a scale set see each other's events. A freeze ends nothing."""

    async def get(path: str) -> str:
        async with metadata.get(f"/metadata/{path}", headers={"Metadata": "true"}) as response:
            return await response.text()

    document = await get("scheduledevents?api-version=2020-07-01")
    events = msgspec.json.decode(document, type=_ScheduledEvents).events
    if not (endings := [event for event in events if event.event_type != "Freeze"]):
        return NEVER
    name = await get("instance/compute/name?api-version=2021-02-01&format=text")
    return min((each.begins_ns() for each in endings if name in each.resources), default=NEVER)


async def _gce(metadata: aiohttp.ClientSession) -> int:
    """Compute Engine tells that an end is coming, and not when."""

    async def get(key: str) -> str:
        path, headers = f"/computeMetadata/v1/instance/{key}", {"Metadata-Flavor": "Google"}
        async with metadata.get(path, headers=headers) as response:
            return await response.text()

    if await get("preempted") == "TRUE":
        return time.time_ns() + GCE_PREEMPTION_NS
    if await get("maintenance-event") == "TERMINATE_ON_HOST_MAINTENANCE":
        return time.time_ns() + GCE_MAINTENANCE_NS
    return NEVER


READERS: dict[str, Reader] = {"azure": _azure, "gce": _gce}


def reader_for(cloud: str) -> Reader:
    if cloud not in READERS:
        raise Refused(f'--spot-notices: "{cloud}" is not a choice. Write {" or ".join(READERS)}.')
    return READERS[cloud]


async def watch(read: Reader, on_notice: Callable[[int], None]) -> None:
    """Tells when the machine will go, and again if that is brought forward."""
    told_ns, failing = NEVER, False
    async with aiohttp.ClientSession(
        os.environ.get("TIDELANE_METADATA_URL", METADATA_URL),
        timeout=aiohttp.ClientTimeout(ANSWER_S),
        raise_for_status=True,
    ) as metadata:
        while True:
            try:
                ends_ns, failing = max(await read(metadata), time.time_ns()), False
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                if not failing:
                    log.warning("cannot look for spot notices: %s", error)
                ends_ns, failing = NEVER, True
            if ends_ns < told_ns:
                on_notice(told_ns := ends_ns)
                left_s = max(ends_ns - time.time_ns(), 0) / SECOND
                log.warning("the cloud takes this node away in %.0fs", left_s)
            await asyncio.sleep(LOOK_EVERY_S)
