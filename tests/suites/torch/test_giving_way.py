"""Real processes under the agent's own end of the control socket, with no server."""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager
from functools import wraps
from pathlib import Path
from types import SimpleNamespace

import pytest

from tidelane.agent import reflex
from tidelane.agent.control import Control
from tidelane.agent.offload.attached import Attached
from tidelane.model.states import Goal

HERE = Path(__file__).parent


def in_a_loop(test):
    @wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


class Job:
    def __init__(self, folder, control):
        self.folder, self.control, self.mover = folder, control, Attached(control)
        self.processes = []

    def said(self, key):
        """The last value that each rank has given for it."""
        values = []
        for path in sorted(self.folder.glob("said-*")):
            lines = map(json.loads, path.read_text().split("\n")[:-1])
            values += [line[key] for line in lines if key in line][-1:]
        return values

    async def until(self, condition):
        async with asyncio.timeout(150):
            while not condition():
                assert not any(process.returncode for process in self.processes)
                await asyncio.sleep(0.01)

    async def offload(self):
        await asyncio.wait_for(self.mover.out(), 60)

    async def restore(self):
        await asyncio.wait_for(self.mover.back(), 60)

    async def ended(self):
        async with asyncio.timeout(150):
            assert [await process.wait() for process in self.processes] == [0] * len(self.processes)

    async def finish(self):
        (self.folder / "finish").touch()
        await self.ended()


@asynccontextmanager
async def running(folder, *case, ranks=0, **env):
    control = Control(folder, lambda: None)
    (folder / "control").mkdir()
    await control.open()
    control.order(Goal.RUN)
    env |= {
        "TIDELANE_CONTROL": str(folder / "control"),
        "TIDELANE_EMULATED": "1",
        "PYTHONPATH": str(HERE.parents[1]),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    job = Job(folder, control)
    try:
        for rank in range(ranks or 1):
            world = {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks} if ranks else {}
            own = os.environ | env | {name: str(value) for name, value in world.items()}
            command = sys.executable, HERE / "cases.py", *case
            job.processes.append(
                await asyncio.create_subprocess_exec(*command, cwd=folder, env=own)
            )
        await job.until(lambda: control.complete)
        yield job
    finally:
        for process in job.processes:
            if process.returncode is None:
                process.kill()
                await process.wait()
        control.close()


@pytest.mark.parametrize("ranks", [0, 2])
@in_a_loop
async def test_a_step_of_many_passes_gives_way_between_two_of_them(tmp_path, ranks):
    async with running(tmp_path, "accumulates", ranks=ranks) as job:
        await job.until(lambda: min(job.said("at")) >= [2, 1])
        promised_s = job.mover.outlook().boundary_ns / 1e9
        stops = []
        while not any(number < 8 for _, number in stops):  # A slow machine may miss a step.
            assert len(stops) < 5
            await job.offload()
            [stop] = set(map(tuple, job.said("at")))
            stops.append(stop)
            await job.restore()
        await job.finish()

    assert 0.3 <= promised_s < 7 * 0.3
    assert set(job.said("same")) == {True}


@in_a_loop
async def test_ranks_with_unequal_passes_still_meet_and_a_long_request_pauses_them(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(reflex, "MAX_GANG_FREEZE_S", 0.01)
    monkeypatch.setattr(reflex, "GANG_PATIENCE_S", 150)
    frozen, agent = set(), reflex.Reflex()
    brake = SimpleNamespace(
        apply=frozen.add, release=frozen.discard, stopped=lambda: asyncio.sleep(0)
    )

    def reached():
        return {member.reached for member in job.control.members}

    async with running(tmp_path, "accumulates", "uneven", ranks=2) as job:
        await job.offload()
        await job.restore()
        agent.register("job", [0], brake, job.control)
        async with agent.clearing([0]):
            assert frozen
            await job.until(lambda: reached() == {Goal.PAUSE})
            assert not frozen
        await job.until(lambda: reached() == {Goal.RUN})
        await job.finish()

    assert job.said("same") == [True, True]


@in_a_loop
async def test_default_ddp_offloads_although_its_buckets_are_more_than_may_stay(tmp_path):
    async with running(tmp_path, "large_ddp", ranks=1) as job:
        await job.until(lambda: job.said("built"))
        await job.offload()
        moved_mib = job.mover.outlook().state_mib
        await job.restore()
        await job.finish()

    assert moved_mib >= 4 * 16  # Weights, gradients, momentum and buckets.
    assert job.said("same") == [True]


@pytest.mark.parametrize(("case", "ranks"), [([], 0), (["mid_step"], 2)])
@in_a_loop
async def test_stopped_while_offloaded_it_trains_on_to_its_next_check_without_the_gpu(
    tmp_path, case, ranks
):
    async with running(tmp_path, "checks_a_flag", *case, ranks=ranks) as job:
        await job.offload()
        job.control.announce_stop()
        for process in job.processes:
            process.terminate()
        await job.ended()

    assert set(job.said("allocated")) == {0}
    assert set(job.said("same")) == {True}


@pytest.mark.parametrize(
    "env", [{}, {"TIDELANE_OFFLOAD": "vmm", "GRAPH": "1"}], ids=["torch", "vmm"]
)
@in_a_loop
async def test_exported_addresses_stay_good_and_only_vmm_keeps_the_others(tmp_path, env):
    async with running(tmp_path, "exports", **env) as job:
        await job.offload()
        await job.restore()
        await job.finish()

    assert job.said("seen") == [[[7] * 4] * 2]
    assert job.said("kept") == [bool(env)]
