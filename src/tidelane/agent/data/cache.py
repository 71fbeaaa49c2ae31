"""A node's cache, kept equal to the server's orders. The server decides what is evicted."""

import asyncio
import logging
import os
import shutil
import sys
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE

import msgspec
from msgspec.structs import replace

from tidelane.agent import scratch
from tidelane.agent.data.copy_folder import CopyFolder
from tidelane.host.daemon import woken
from tidelane.model.data_orders import CopyOrder, CopyStage, CopyStatus, DataMount, Progress
from tidelane.model.errors import TidelaneError
from tidelane.model.protocol import Launch
from tidelane.model.specs.dataset import variable_of
from tidelane.model.units import GIB

log = logging.getLogger(__name__)

ROOTS_FOLDER = Path("/var/cache/tidelane")
"""For an agent that runs as root, since its state folder is closed to the owners of jobs."""
FETCHES_AT_ONCE = 4
REPAIR_WAIT_S = 10.0
"""How long a launch keeps its GPUs while a damaged copy is mended."""
LOOK_EVERY_S = 1.0
_FETCHER = (sys.executable, "-P", "-m", "tidelane.agent.data.fetcher")


def folder_for(state_folder: Path, chosen: Path | None) -> Path:
    """Each agent has one of its own, since it removes all that it was not told to hold."""
    if not (chosen or os.geteuid() == 0):
        return state_folder.absolute() / "cache"
    own = f"{state_folder.name}-{zlib.crc32(bytes(state_folder.resolve())):08x}"
    return (chosen or ROOTS_FOLDER).absolute() / own


def size_mib(folder: Path, chosen: int | None) -> int:
    """The default is half of the disk."""
    if chosen is not None:
        return chosen
    existing = next(path for path in (folder, *folder.parents) if os.path.isdir(path))
    return (shutil.disk_usage(existing).total >> 31) * GIB


class _Held:
    """One copy, and the task that checks and fetches it."""

    def __init__(self, folder: CopyFolder, order: CopyOrder) -> None:
        self.folder, self.order = folder, order
        self.status = CopyStatus(order.key, order.stage, order.attempt)
        self.work: asyncio.Task[None] | None = None


class Cache:
    def __init__(self, folder: Path, launches: Callable[[], Iterable[Launch]]) -> None:
        """`launches` are those of the work that has not ended. All in `folder` is the cache's."""
        self._folder, self._launches = folder, launches
        self._orders: Sequence[CopyOrder] | None = None
        self._held: dict[str, _Held] = {}
        self._ordered, self._followed = asyncio.Event(), asyncio.Event()
        self._has_room, self._turns = asyncio.Event(), asyncio.Semaphore(FETCHES_AT_ONCE)
        self.unreported: dict[str, CopyStatus] = {}
        self.news = asyncio.Event()

    def follow(self, orders: Sequence[CopyOrder] | None) -> None:
        """None comes from a server that knows nothing of caches."""
        if orders is not None and (orders != self._orders or self._disagrees_with(orders)):
            self._orders = orders
            self._followed.clear()
            self._ordered.set()

    async def run(self) -> None:
        await woken(self._ordered)
        while True:
            orders = {order.key: order for order in self._orders or ()}
            for key in self._held.keys() - orders.keys():
                await self._stop(self._held.pop(key))
            on_disk = set(os.listdir(self._folder) if os.path.isdir(self._folder) else ())
            if unwanted := on_disk - orders.keys():
                self._has_room.clear()
            for order in orders.values():
                await self._take(order)
            if not self._ordered.is_set():
                self._followed.set()
            in_use = {mount.key for launch in self._launches() for mount in launch.data}
            for key in unwanted - in_use:
                await asyncio.to_thread(self._evict, CopyFolder(self._folder / key))
            if not unwanted & in_use:
                self._has_room.set()
            await woken(self._ordered, LOOK_EVERY_S if unwanted & in_use else None)

    async def furnish(self, launch: Launch) -> Launch:
        """The launch with a variable and a mount for each data set, once all are found intact."""
        paths = {variable_of(mount.dataset): await self._path_of(mount) for mount in launch.data}
        volumes = list(launch.spec.volumes)
        taken = {volume.split(":")[1] for volume in volumes}
        volumes += (f"{path}:{path}:ro" for path in sorted(set(paths.values()) - taken))
        spec = replace(launch.spec, volumes=tuple(volumes)) if launch.spec.image else launch.spec
        return replace(launch, env=launch.env | paths, spec=spec)

    async def _path_of(self, mount: DataMount) -> str:
        if mount.folder:
            if not await asyncio.to_thread(os.path.exists, mount.folder):
                raise TidelaneError(f"its node has no {mount.folder}, where {mount.dataset} lives")
            return mount.folder
        await self._followed.wait()
        if (held := self._held.get(mount.key)) is None:
            raise TidelaneError(f"its node has no copy of {mount.dataset}")
        if not await asyncio.to_thread(held.folder.is_intact):
            if not held.work or held.work.done():
                held.work = asyncio.create_task(self._complete(held))
            await asyncio.wait([held.work], timeout=REPAIR_WAIT_S)
            if not (held.work.done() and held.status.stage is CopyStage.READY):
                raise TidelaneError(f"its node's copy of {mount.dataset} was found damaged")
        return str(held.folder.files)

    def _disagrees_with(self, orders: Sequence[CopyOrder]) -> bool:
        held = ((order, self._held.get(order.key)) for order in orders)
        return any(not copy or copy.status.stage is not order.stage for order, copy in held)

    async def _take(self, order: CopyOrder) -> None:
        held = self._held.get(order.key)
        if held and held.order.attempt == order.attempt:
            held.order = order
            if held.status.stage is not order.stage:
                self._tell(held)
            return
        if held:
            await self._stop(held)
        held = self._held[order.key] = _Held(CopyFolder(self._folder / order.key), order)
        if order.stage is not CopyStage.FAILED:
            held.work = asyncio.create_task(self._complete(held))

    async def _stop(self, held: _Held) -> None:
        if held.work and held.work.cancel():
            await asyncio.wait([held.work])

    def _evict(self, folder: CopyFolder) -> None:
        with suppress(OSError):
            folder.complete.unlink()
        scratch.remove(str(folder.path))

    async def _complete(self, held: _Held) -> None:
        fault = ""
        if not await asyncio.to_thread(held.folder.is_intact):
            self._tell(held, stage=CopyStage.FETCHING, done_mib=0, fault="")
            await self._has_room.wait()
            try:
                async with self._turns:
                    fault = held.order.fault or await self._fetch(held)
            except OSError as error:
                fault = f"its cache cannot be written: {error.strerror}"
        for secret in filter(None, held.order.credentials.values()):
            fault = fault.replace(secret, "***")
        if fault:
            log.warning("cannot fetch %s: %s", held.order.key, fault)
        self._tell(held, stage=CopyStage.FAILED if fault else CopyStage.READY, fault=fault)

    async def _fetch(self, held: _Held) -> str:
        """Returns why it failed, if it did."""
        for path in reversed((self._folder, *self._folder.parents)):
            if not path.exists():
                path.mkdir(exist_ok=True)
                path.chmod(0o755)
        env = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        fetcher = await asyncio.create_subprocess_exec(
            *_FETCHER, held.folder.path, stdin=PIPE, stdout=PIPE, env=env
        )
        assert fetcher.stdin
        assert fetcher.stdout
        fault = "the process that fetched it was killed"
        try:
            fetcher.stdin.write(msgspec.json.encode(held.order) + b"\n")
            async for line in fetcher.stdout:
                progress = msgspec.json.decode(line, type=Progress)
                fault = progress.fault or fault
                self._tell(held, done_mib=progress.done_mib)
            return fault if await fetcher.wait() else ""
        finally:
            fetcher.stdin.close()
            await fetcher.wait()

    def _tell(self, held: _Held, **news: object) -> None:
        held.status = self.unreported[held.order.key] = replace(held.status, **news)
        self.news.set()
