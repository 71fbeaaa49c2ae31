import gc
import signal
import threading
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from harness.trainer import Run
from tidelane.torch import _discovery, _host_buffers, _mover
from tidelane.torch._host_buffers import HostBuffers
from tidelane.torch._pacing import DEPTH, Pacer, mark_on_gpu


def blocks_of(*tensors):
    """Only these, since the process has other tests' tensors too."""
    wanted = {tensor.untyped_storage()._cdata for tensor in tensors}
    return [block for block in _discovery.discover("cpu").blocks if block.storage._cdata in wanted]


def test_views_of_every_type_share_one_block_and_come_back_as_views():
    base = torch.arange(64, dtype=torch.float32)
    views = [base[3::5], base.view(8, 8).T, base.view(torch.bfloat16), base.view(torch.complex64)]
    before, buffers = [view.clone() for view in views], HostBuffers()

    [block] = blocks_of(base, *views)
    buffers.park([block])
    emptied = base.untyped_storage().nbytes()
    buffers.fetch()

    assert emptied == 0
    assert all(map(torch.equal, views, before))
    base[3] = -1
    assert views[0][0] == -1


def test_gradients_and_optimizer_state_are_found_although_nothing_names_them():
    run = Run()
    run.step()
    gc.freeze()
    try:
        found = {block.storage._cdata for block in _discovery.discover("cpu").blocks}
    finally:
        gc.unfreeze()

    state = [tensor for each in run.optimizer.state.values() for tensor in each.values()]
    state += [weight.grad for weight in run.model.parameters()]
    assert {tensor.untyped_storage()._cdata for tensor in state} <= found


def test_a_survey_keeps_no_garbage_alive_where_python_froze_some_objects_itself(monkeypatch):
    monkeypatch.setattr(gc, "get_freeze_count", lambda: 375)  # As Python 3.12 begins.
    cycle = SimpleNamespace(tensor=torch.ones(4))
    cycle.itself, tensor = cycle, weakref.ref(cycle.tensor)

    _discovery.discover("cpu")
    del cycle
    gc.collect()

    assert tensor() is None


def test_state_can_move_between_a_forward_and_its_backward():
    weight, buffers = torch.randn(8, requires_grad=True), HostBuffers()
    hidden = weight.exp()
    loss = hidden.sum()

    buffers.park(blocks_of(weight, hidden, loss))
    buffers.fetch()

    loss.backward()
    assert torch.equal(weight.grad, hidden)


def test_memory_that_others_can_see_stays_where_it_is():
    shared, exported = torch.ones(4).share_memory_(), torch.ones(4)
    array, sparse = exported.numpy(), torch.eye(2).to_sparse()

    assert blocks_of(shared, exported) == []
    assert array.sum() + sparse.to_dense().sum() == 6


def test_host_memory_is_used_again_and_grows_only_by_what_is_new():
    old, new, buffers = torch.ones(4096), torch.full((128,), 2.0), HostBuffers()

    for tensors in ([old], [old], [new, old]):
        buffers.park(blocks_of(*tensors))
        buffers.fetch()

    assert [slab.nbytes() for slab in buffers._slabs] == [old.nbytes, new.nbytes]
    assert (old.sum(), new.sum()) == (4096, 256)


@pytest.mark.parametrize(("available", "built"), [([99, 99, 99], [8, 16, 19]), ([99, 21], [8])])
def test_pinning_ahead_goes_by_stages_and_stops_when_the_host_runs_short(
    monkeypatch, available, built
):
    tensors, grown = [torch.ones(kib << 8) for kib in (1, 4, 8, 2, 4)], []
    buffers = HostBuffers(grew=lambda size: grown.append(size >> 10))
    monkeypatch.setattr(_host_buffers, "STAGE_BYTES", 8 << 10)
    monkeypatch.setattr(_host_buffers, "_available_bytes", lambda: available.pop(0) << 10)

    buffers._build_if_room([tensor.nbytes for tensor in tensors], None)
    assert grown == built
    buffers.park(blocks_of(*tensors))
    buffers.fetch()

    assert buffers.size == 19 << 10


def test_a_tensor_that_cannot_be_surveyed_is_an_obstacle_and_not_a_crash(monkeypatch):
    def refuse(_):
        raise AttributeError("no such thing")

    told = {}
    monkeypatch.setattr(_mover, "discover", refuse)

    _mover.Mover(SimpleNamespace(tell=told.update)).look_around()

    assert told["obstacle"] == "its tensors cannot be listed: no such thing"


def test_what_a_signal_handler_raises_during_a_survey_reaches_the_program(monkeypatch):
    def stop(*_):
        raise RuntimeError("told to stop")

    def interrupted(_):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return _discovery.Inventory([], "")

    monkeypatch.setattr(_mover, "discover", interrupted)
    handler = signal.signal(signal.SIGUSR1, stop)
    try:
        with pytest.raises(RuntimeError, match="told to stop"):
            _mover.Mover(SimpleNamespace(tell=dict)).look_around()
    finally:
        signal.signal(signal.SIGUSR1, handler)


def test_a_restore_that_finds_no_memory_leaves_the_state_whole_on_the_host(monkeypatch):
    with torch.inference_mode():
        frozen = torch.arange(4.0)
    weight, buffers = nn.Parameter(torch.arange(6.0)), HostBuffers()
    buffers.park(blocks_of(weight, frozen))

    def refuse(*_):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(torch.UntypedStorage, "resize_", refuse)
    with pytest.raises(RuntimeError):
        buffers.fetch()
    buffers.settle_here()

    assert (weight.tolist(), frozen.tolist()) == ([0, 1, 2, 3, 4, 5], [0, 1, 2, 3])


def test_much_memory_out_of_pythons_reach_is_an_obstacle(monkeypatch):
    blocks = blocks_of(tensor := torch.ones(4))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: tensor.nbytes + (3 << 30))

    assert _discovery._out_of_reach(blocks).startswith("3.0GiB of its GPU memory is held outside")


def test_each_gpu_that_a_process_uses_is_limited_once_and_no_other_is_touched(monkeypatch):
    limits = []
    gpus = SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 4,
        memory_reserved=lambda gpu: gpu % 2,
        device=nullcontext,
        get_device_properties=lambda _: SimpleNamespace(total_memory=80 << 30),
        set_per_process_memory_fraction=lambda *limit: limits.append(limit),
    )
    monkeypatch.setattr(_mover, "torch", SimpleNamespace(cuda=gpus))
    monkeypatch.setattr(_mover, "discover", lambda _: _discovery.Inventory([], ""))
    monkeypatch.setenv("TIDELANE_GPU_MEMORY_MIB", str((20 << 10) + _mover.CONTEXT_MIB))

    for _ in range(2):
        _mover.Mover(SimpleNamespace(tell=dict)).look_around()

    assert limits == [(0.25, 1), (0.25, 3)]


class Queue:
    """Stands in for a GPU's queue, and its events."""

    def __init__(self):
        self.marked = self.waited = self.deepest = 0
        self.devices = []

    def mark(self, device):
        self.devices.append(device and device.type)
        self.deepest = max(self.deepest, self.marked - self.waited)
        self.marked += 1
        return self

    def synchronize(self):
        self.waited += 1


@pytest.fixture
def paced():
    queue = Queue()
    pacer = Pacer(queue.mark)
    pacer.stepped(True, 0)
    yield pacer, queue
    pacer.stepped(False, 0)


def test_pacing_bounds_the_queue_forward_and_backward_and_stops_when_told(paced):
    pacer, queue = paced
    model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(9)])

    loss = model(torch.ones(4)).sum()
    forward = queue.marked
    loss.backward()
    pacer.stepped(False, 1)
    model(torch.ones(4))

    assert (forward, queue.marked, queue.deepest) == (10, 20, DEPTH)


def test_marks_go_to_the_device_that_has_the_work_and_none_to_the_cpu(paced):
    _, queue = paced

    loss = nn.Linear(4, 4, device="meta")(torch.ones(4, device="meta")).sum()
    nn.Identity()(torch.ones(4))
    loss.backward()

    assert queue.devices == ["meta", "cpu", "meta"]
    assert mark_on_gpu(torch.device("cpu")) is None


def test_a_model_of_many_brief_modules_gets_few_marks(paced):
    pacer, queue = paced
    model = nn.Sequential(*[nn.Identity() for _ in range(99)])
    model(torch.ones(4))

    pacer.stepped(True, step_s=0.01)
    model(torch.ones(4))

    assert queue.marked == 100 + 5


def test_pacing_changes_no_bit(paced):
    def train():
        run = Run()
        for _ in range(3):
            run.step()
        return run.digest()

    with_pacing = train()
    paced[0].stepped(False, 0)

    assert train() == with_pacing
