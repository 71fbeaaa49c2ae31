"""How long the ranks of a gang may run beside a busy replica."""

import asyncio
from unittest.mock import Mock

import pytest

from tidelane.agent import reflex
from tidelane.agent.control import Control
from tidelane.agent.freezer import Freezer


def holds_during_a_request(boundary_s, paused, timers):
    """Whether the gang is frozen at first and after each timer, and the timers' delays."""

    async def request():
        loop, freezer = asyncio.get_running_loop(), Freezer(Mock(freeze=list))
        control = Mock(Control, pauses_together=True, boundary_s=boundary_s, all_paused=paused)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(loop, "call_later", call_later := Mock())
            reflex.Yielder([0], freezer, control).pause()
            frozen, delays = [bool(freezer.holders)], []
            for _ in range(timers):
                delay_s, callback, *arguments = call_later.call_args.args
                callback(*arguments)
                frozen.append(bool(freezer.holders))
                delays.append(delay_s)
        return frozen, delays

    return asyncio.run(request())


@pytest.mark.parametrize(("boundary_s", "delay_s"), [(0.1, reflex.MAX_GANG_FREEZE_S), (60, 60)])
def test_a_gang_runs_on_only_for_a_replica_that_has_been_busy_as_long_as_that_takes(
    boundary_s, delay_s
):
    assert holds_during_a_request(boundary_s, True, timers=1) == ([True, False], [delay_s])


@pytest.mark.parametrize("paused", [True, False])
def test_a_gang_that_does_not_reach_its_boundary_is_frozen_again(paused):
    frozen, _ = holds_during_a_request(0.1, paused, timers=2)

    assert frozen == [True, False, not paused]
