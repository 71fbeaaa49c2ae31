"""Submitting pilots, finding them again, and cancelling them.

`sbatch` has no idempotency key, and may fail or hang after it has succeeded. So each pilot bears
its machines' names in its comment, and the queue alone says which pilots exist.
"""

import asyncio
import re
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from tidelane.formats.hostlists import compress, expand
from tidelane.formats.slurm_topology import MAX_FILE_BYTES, parse_topology
from tidelane.formats.slurm_units import parse_time
from tidelane.formats.text import read_text
from tidelane.model.errors import TidelaneError
from tidelane.model.fleet import Instance, InstanceState, Inventory, Machine, MachineStage, Offer
from tidelane.model.specs.pool_slurm import SlurmPoolSpec
from tidelane.model.units import MINUTE, NEVER
from tidelane.pools.provider import Declined, ProviderContext
from tidelane.pools.slurm.login import CommandFailed, Login
from tidelane.pools.slurm.maintenance import SHOW_RESERVATIONS, least_minutes, next_window_ns
from tidelane.pools.slurm.partition import (
    SINFO,
    PilotRequest,
    node_types_in,
    request_for,
    type_for,
    without_reserved,
)
from tidelane.pools.slurm.pilot_config import PilotConfig, batch_script
from tidelane.pools.slurm.scontrol import records_in

ANYWHERE, ONE_LEAF, ONE_BLOCK = "pilot", "pilot under one switch", "pilot in one block"
BEFORE_MAINTENANCE = " until maintenance"
REMOTE_FOLDER = ".local/state/tidelane/pilots"
_REFRESH_S = 600
_SHOW = ("scontrol", "--oneliner", "--all", "show")
_MIN_ALONE_NS = 10 * MINUTE
_ENDED = {
    "BOOT_FAIL": "lost to a failed boot",
    "CANCELLED": "cancelled in Slurm",
    "DEADLINE": "ended at its deadline in Slurm",
    "NODE_FAIL": "lost to a node failure",
    "OUT_OF_MEMORY": "ended by Slurm for lack of memory",
    "PREEMPTED": "preempted by Slurm",
    "TIMEOUT": "ended at its time limit in Slurm",
}
_LEAVING = {"COMPLETING": "ended in Slurm", "SUSPENDED": "suspended by Slurm"}
# After these the controller may still have taken the job.
_UNSURE = re.compile(r"timed out|zero bytes|(send|receive|shutdown) failure|connection", re.I)


class SlurmPool:
    settle_s = 60.0
    list_every_s = 10.0

    def __init__(self, spec: SlurmPoolSpec, context: ProviderContext) -> None:
        self._spec, self._context, self._login = spec, context, Login(spec.ssh)
        self._job_name, self._tag = f"tidelane-{spec.name}", f"tidelane:{context.cluster}:"
        self._folder = REMOTE_FOLDER if spec.ssh else str(context.folder)
        self._request: PilotRequest | None = None
        self._offers: tuple[Offer, ...] = ()
        self._topology = self._topology_name = self._trouble = self._reservations = ""
        self._hosts: frozenset[str] = frozenset()
        self._wall_ns, self._refresh_s = NEVER, 0.0
        self._last: tuple[float, Sequence[Machine], Inventory] | None = None

    async def list_instances(self, machines: Sequence[Machine]) -> Inventory:
        if self._last and self._is_long_wait(machines, *self._last[:2]):
            return self._last[2]
        queue = await self._login.run(
            *("squeue", "--noheader", "--me", "--all", "--states=all"),
            *(f"--name={self._job_name}", "--format=%A|%T|%r|%k"),
        )
        if time.monotonic() >= self._refresh_s:
            await self._refresh_offers()
        held = {machine.id for machine in machines if machine.held}
        inventory = Inventory(
            self._offers_now(), tuple(self._instances(queue, held)), self._trouble
        )
        self._last = time.monotonic(), machines, inventory
        return inventory

    async def request(self, machines: Sequence[Machine]) -> None:
        spec, names = self._spec, [machine.id for machine in machines]
        if not self._request:
            raise Declined(self._trouble)
        config = PilotConfig(
            tickets=tuple(map(self._context.ticket, names)),
            hardware=self._request.hardware,
            emulate_gpus=spec.emulate_gpus,
            limit_ns=spec.max_duration,
            alone_ns=max(spec.idle_timeout, _MIN_ALONE_NS),
            topology=self._topology,
            topology_name=self._topology_name,
        )
        offer = machines[0].offer
        window_ns = offer.endswith(BEFORE_MAINTENANCE) and self._window_ns()
        chosen = {
            "partition": spec.partition,
            "account": spec.account,
            "qos": spec.qos,
            "time": spec.max_duration and -(-spec.max_duration // MINUTE),
            "time-min": window_ns and least_minutes(window_ns, time.time_ns()),
            "switches": offer.startswith(ONE_LEAF) and 1,
            "output": "pilot-%j.log",
        }
        options = [f"--{name}={value}" for name, value in chosen.items() if value]
        options += [*self._request.options, *spec.sbatch_options]
        # These come last, so that nothing overrides them. A requeued pilot's tickets are spent.
        options += [f"--job-name={self._job_name}", f"--comment={self._tag}{compress(names)}"]
        options += [f"--nodes={len(names)}", "--ntasks-per-node=1", "--no-requeue"]
        python = spec.python or ("python3" if spec.ssh else sys.executable)
        try:
            await self._login.submit(
                self._folder, options, batch_script(config, spec.setup, python)
            )
        except CommandFailed as failure:
            refused = "sbatch: " in str(failure) and not _UNSURE.search(str(failure))
            raise (Declined if refused else TidelaneError)(str(failure)) from None

    async def terminate(self, machines: Sequence[Machine]) -> None:
        if jobs := sorted({machine.handle for machine in machines if machine.handle}):
            await self._login.run("scancel", "--quiet", f"--name={self._job_name}", *jobs)

    async def close(self) -> None:
        pass

    def _is_long_wait(
        self, machines: Sequence[Machine], asked_s: float, before: Sequence[Machine]
    ) -> bool:
        """A pilot may queue for a day, and sites ban users who ask about it every two seconds."""
        changing = [machine for machine in machines if machine.stage is not MachineStage.JOINED]
        long_ago_ns = time.time_ns() - MINUTE // 2
        waiting = all(
            m.stage is MachineStage.STARTING and m.seen and m.since_ns < long_ago_ns
            for m in changing
        )
        fresh = machines == before and time.monotonic() - asked_s < self.list_every_s
        return bool(changing) and waiting and fresh

    def _offers_now(self) -> tuple[Offer, ...]:
        """Work that fits before maintenance gets a short pilot. Other work waits for a full one."""
        if not (window_ns := self._window_ns()):
            return self._offers
        now_ns = time.time_ns()
        ends_ns = (now_ns // MINUTE + least_minutes(window_ns, now_ns)) * MINUTE
        short = (
            replace(o, name=o.name + BEFORE_MAINTENANCE, ends_ns=ends_ns) for o in self._offers
        )
        return (*short, *self._offers)

    def _window_ns(self) -> int | None:
        """The start of maintenance that a pilot of the full length would run into."""
        now_ns = time.time_ns()
        window_ns = next_window_ns(self._reservations, self._hosts, now_ns)
        return window_ns if window_ns and window_ns - now_ns < self._wall_ns else None

    async def _refresh_offers(self) -> None:
        """A fault here stops new pilots, while those that exist are still watched."""
        try:
            kinds = node_types_in(await self._login.run(*SINFO), self._spec.partition)
            kind = type_for(self._spec, kinds)
            kind = without_reserved(kind, await self._login.run(*_SHOW, "node", kind.hosts))
            await self._read_partition()
            request, labels = request_for(self._spec, kind), await self._network_labels()
            self._reservations = await self._login.run(*SHOW_RESERVATIONS)
            self._hosts = frozenset(expand(kind.hosts))
        except TidelaneError as error:
            self._request, self._offers, self._trouble = None, (), str(error)
            return
        shared_labels: dict[str, tuple[str, ...]] = {ANYWHERE: ()}
        if "block" in labels:
            shared_labels[ONE_BLOCK] = tuple(sorted(k for k in labels if k.startswith("block")))
        elif labels:
            shared_labels[ONE_LEAF] = tuple(sorted(labels))
        self._offers = tuple(
            Offer(name, request.hardware, together=True, alike=alike, queues=True)
            for name, alike in shared_labels.items()
        )
        self._request, self._trouble, self._refresh_s = request, "", time.monotonic() + _REFRESH_S

    async def _read_partition(self) -> None:
        names = (self._spec.partition or "").split(",")
        for found in records_in(await self._login.run(*_SHOW, "partition")):
            if found["PartitionName"] in names if names[0] else found.get("Default") == "YES":
                self._topology_name = found.get("Topology", "").replace("(null)", "")
                times = (found.get(field, "") for field in ("DefaultTime", "MaxTime"))
                limits = (parse_time(text) for text in times if text[:1].isdecimal())
                self._wall_ns = self._spec.max_duration or next(limits, None) or NEVER
                return

    async def _network_labels(self) -> set[str]:
        if source := self._spec.topology:
            text = await asyncio.to_thread(read_text, Path(source), MAX_FILE_BYTES)
            self._topology = text
        try:
            named = filter(None, [self._topology_name])
            text = self._topology or await self._login.run("scontrol", "show", "topology", *named)
            nodes = await asyncio.to_thread(parse_topology, text, source or "scontrol")
        except TidelaneError:
            if source:
                raise
            return set()  # The cluster has no topology plugin.
        return {label for labels in nodes.values() for label in labels}

    def _instances(self, queue: str, held: set[str]) -> Iterator[Instance]:
        for line in queue.splitlines():
            row = re.fullmatch(rf"(\d+)\|(\w+)\|(.*)\|{re.escape(self._tag)}(\S+)", line.strip())
            for name in expand(row[4]) if row else ():
                assert row
                state, note = self._state_of(row[1], row[2], row[3], name in held)
                yield Instance(name, state, row[1], note)

    def _state_of(
        self, job: str, state: str, reason: str, was_held: bool
    ) -> tuple[InstanceState, str]:
        if state == "RUNNING":
            return InstanceState.HELD, f"its pilot {job} is starting"
        if state in _ENDED:
            return InstanceState.GONE, _ENDED[state]
        if state in ("COMPLETED", "FAILED"):
            return InstanceState.GONE, f"left by its pilot. See {self._folder}/pilot-{job}.log"
        if state in _LEAVING:
            return InstanceState.ENDING, _LEAVING[state]
        if state in ("PENDING", "REQUEUED", "REQUEUE_HOLD", "SPECIAL_EXIT") and was_held:
            return InstanceState.ENDING, "requeued by Slurm"
        if was_held:
            return InstanceState.UNKNOWN, ""
        return InstanceState.PENDING, f"its pilot {job} waits in Slurm's queue ({reason})"
