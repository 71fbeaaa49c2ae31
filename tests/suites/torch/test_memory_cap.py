from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

from tidelane.torch._agent_client import OFFLOAD
from tidelane.torch._devices import Cuda
from tidelane.torch._memory_cap import ALLOWANCE, ASSUMED_OVERHEAD, MemoryCap
from tidelane.torch._mover import Mover

GIB = 1 << 30


@pytest.fixture
def granted(monkeypatch):
    """A process that has 18 GiB reserved on the second of two cards of 80 GiB."""

    def grant(gib):
        monkeypatch.setenv("TIDELANE_GPU_MEMORY_MIB", str(gib << 10))
        card = Mock(
            Cuda,
            in_use=lambda: [1],
            total_bytes=lambda _: 80 * GIB,
            reserved_bytes=lambda _: 18 * GIB,
        )
        cap = MemoryCap(card)
        for _ in range(2):
            cap.apply([1])
        return cap, card

    return grant


def test_a_share_is_capped_once_and_no_other_gpu_is_touched(granted):
    _, card = granted(20)

    card.cap.assert_called_once_with(1, 20 * GIB - ASSUMED_OVERHEAD)


@pytest.mark.parametrize(("held_gib", "cap_gib", "emptied"), [(19, 19, False), (21, 17, True)])
def test_the_cap_makes_way_for_what_lies_outside_pytorch(granted, held_gib, cap_gib, emptied):
    cap, card = granted(20)

    cap.measured([0, held_gib << 10])

    card.cap.assert_called_with(1, cap_gib * GIB)
    assert card.empty_cache.called == emptied


def test_cache_that_went_after_the_driver_was_asked_is_not_taken_for_overhead(granted):
    cap, card = granted(20)
    cap.measured([0, 19 << 10])

    card.reserved_bytes = lambda _: 5 * GIB
    cap.measured([0, 20 << 10])

    card.cap.assert_called_with(1, 19 * GIB)


def test_a_whole_card_is_capped_only_while_it_is_shared(granted):
    cap, card = granted(72)
    card.cap.assert_not_called()

    cap.measured([0, 19 << 10])
    cap.measured([])

    assert [call.args[1] for call in card.cap.call_args_list] == [71 * GIB, 80 * GIB]


def test_a_gpu_that_was_given_up_stays_closed(granted):
    cap, card = granted(72)

    cap.close([1])
    cap.measured([0, 1024])

    card.cap.assert_called_once_with(1, 18 * GIB + ALLOWANCE)


def test_an_allocator_that_keeps_no_statistics_raises_nothing_into_a_step(monkeypatch):
    refusal = RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", Mock(side_effect=refusal))

    assert Cuda().in_use() == []


def test_the_cache_is_left_alone_while_the_state_is_on_its_way_out():
    mover = Mover(Mock(goal=OFFLOAD, held_mib=[1024]))
    mover.cap = Mock(MemoryCap)

    with ThreadPoolExecutor() as listener:
        mover._offload = lambda: listener.submit(mover.keep_to_grant).result()
        mover.obey()
    mover.keep_to_grant()

    assert mover.reached == OFFLOAD
    mover.cap.measured.assert_not_called()


def test_an_error_of_cuda_does_not_end_the_thread_that_hears_orders():
    mover = Mover(Mock(held_mib=[1024]))
    mover.cap = Mock(MemoryCap, measured=Mock(side_effect=RuntimeError("CUDA error")))

    mover.keep_to_grant()

    mover.cap.measured.assert_called_once_with([1024])
