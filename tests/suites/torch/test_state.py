import gc
import signal
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from harness.trainer import Run
from tidelane.torch import _cpu_fallback, _discovery, _exports, _host_buffers, _methods, _mover
from tidelane.torch._devices import Emulated
from tidelane.torch._discovery import Inventory
from tidelane.torch._host_buffers import HostBuffers


def blocks_of(*tensors):
    """Only these, since the process has other tests' tensors too."""
    wanted = {tensor.untyped_storage()._cdata for tensor in tensors}
    return [block for block in _discovery.discover("cpu").movable if block.storage._cdata in wanted]


def only(*tensors):
    return Inventory(blocks_of(*tensors))


def reallocation():
    return _methods.Reallocation(Emulated(), lambda _size: None)


def test_views_of_every_type_share_one_block_and_come_back_as_views():
    base = torch.arange(64, dtype=torch.float32)
    views = [base[3::5], base.view(8, 8).T, base.view(torch.bfloat16), base.view(torch.complex64)]
    before, method = [view.clone() for view in views], reallocation()

    [block] = blocks_of(base, *views)
    method.offload(Inventory([block]))
    emptied = base.untyped_storage().nbytes()
    method.restore()

    assert emptied == 0
    assert all(map(torch.equal, views, before))
    base[3] = -1
    assert views[0][0] == -1


def test_gradients_and_optimizer_state_are_found_although_nothing_names_them():
    run = Run()
    run.step()
    gc.freeze()
    try:
        found = {block.storage._cdata for block in _discovery.discover("cpu").movable}
    finally:
        gc.unfreeze()

    state = [tensor for each in run.optimizer.state.values() for tensor in each.values()]
    state += [weight.grad for weight in run.model.parameters()]
    assert {tensor.untyped_storage()._cdata for tensor in state} <= found


def test_discovery_keeps_no_garbage_alive_where_python_froze_some_objects_itself(monkeypatch):
    monkeypatch.setattr(gc, "get_freeze_count", lambda: 375)  # As Python 3.12 begins.
    cycle = SimpleNamespace(tensor=torch.ones(4))
    cycle.itself, tensor = cycle, weakref.ref(cycle.tensor)

    _discovery.discover("cpu")
    del cycle
    gc.collect()

    assert tensor() is None


def test_a_tensor_that_was_discovered_is_freed_as_soon_as_the_program_drops_it():
    reference = weakref.ref(tensor := torch.ones(4))

    _discovery.discover("cpu")
    del tensor

    assert reference() is None


def test_state_can_move_between_a_forward_and_its_backward():
    weight, method = torch.randn(8, requires_grad=True), reallocation()
    hidden = weight.exp()
    loss = hidden.sum()

    method.offload(only(weight, hidden, loss))
    method.restore()

    loss.backward()
    assert torch.equal(weight.grad, hidden)


def test_memory_that_others_can_see_stays_where_it_is():
    shared, exported = torch.ones(4).share_memory_(), torch.ones(4)
    array, sparse = exported.numpy(), torch.eye(2).to_sparse()

    assert blocks_of(shared, exported) == []
    assert array.sum() + sparse.to_dense().sum() == 6


def test_host_memory_is_used_again_and_grows_only_by_what_is_new():
    old, new, method = torch.ones(4096), torch.full((128,), 2.0), reallocation()

    for tensors in ([old], [old], [new, old]):
        method.offload(only(*tensors))
        method.restore()

    assert [slab.nbytes() for slab in method._buffers._slabs] == [old.nbytes, new.nbytes]
    assert (old.sum(), new.sum()) == (4096, 256)


@pytest.mark.parametrize(("available", "built"), [([99, 99, 99], [8, 16, 19]), ([99, 21], [8])])
def test_pinning_ahead_goes_by_stages_and_stops_when_the_host_runs_short(
    monkeypatch, available, built
):
    tensors, grown = [torch.ones(kib << 8) for kib in (1, 4, 8, 2, 4)], []
    buffers = HostBuffers(Emulated(), grew=lambda size: grown.append(size >> 10))
    monkeypatch.setattr(_host_buffers, "STAGE_BYTES", 8 << 10)
    monkeypatch.setattr(_host_buffers, "_available_bytes", lambda: available.pop(0) << 10)
    sizes = [tensor.nbytes for tensor in tensors]

    buffers._pin_if_room(sizes)
    assert grown == built
    buffers.take(sizes)

    assert buffers.size == 19 << 10


def test_memory_is_pinned_in_pieces_and_no_copy_spans_two(monkeypatch):
    monkeypatch.setattr(_host_buffers, "PIECE_BYTES", 4096)
    device, pinned, tensors = Emulated(), [], [torch.randn(1500), torch.randn(1100)]
    device.pin = lambda address, size: pinned.append(range(address, address + size + 1))
    method, before = _methods.Reallocation(device, print), [each.clone() for each in tensors]

    method.offload(only(*tensors))
    copied = [own for block, buffer in method._moved for own, _ in buffer._pieces(buffer.storage)]
    method.restore()

    assert (len(pinned), len(copied)) == (3, 4)
    for own in copied:
        assert any(own.data_ptr() in r and own.data_ptr() + own.nbytes() in r for r in pinned)
    assert all(map(torch.equal, tensors, before))


def test_a_tensor_that_cannot_be_listed_is_an_obstacle_and_not_a_crash(monkeypatch):
    def refuse(_):
        raise AttributeError("no such thing")

    told = {}
    monkeypatch.setattr(_mover, "discover", refuse)

    _mover.Mover(SimpleNamespace(tell=told.update)).look_around()

    assert told["obstacle"] == "its tensors cannot be listed: no such thing"


def test_what_a_signal_handler_raises_during_discovery_reaches_the_program(monkeypatch):
    def stop(*_):
        raise RuntimeError("told to stop")

    def interrupted(_):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return Inventory()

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
    weight, method = nn.Parameter(torch.arange(6.0)), reallocation()
    method.offload(only(weight, frozen))

    def refuse(*_):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(torch.UntypedStorage, "resize_", refuse)
    with pytest.raises(RuntimeError):
        method.restore()
    _cpu_fallback.point_at_copies(method.copies(Inventory()))

    assert (weight.tolist(), frozen.tolist()) == ([0, 1, 2, 3, 4, 5], [0, 1, 2, 3])


def test_the_stand_in_brings_memory_back_at_another_address():
    tensors, method = [torch.ones(size) for size in (1, 100, 100_000)], reallocation()
    before = [tensor.data_ptr() for tensor in tensors]

    method.offload(only(*tensors))
    method.restore()

    assert all(tensor.data_ptr() != old for tensor, old in zip(tensors, before, strict=True))


@pytest.mark.parametrize("kind", [torch.cuda.CUDAGraph, torch.accelerator.Graph])
def test_every_kind_of_graph_is_an_obstacle(kind):
    graph = object.__new__(kind) if kind is torch.cuda.CUDAGraph else kind.__base__.__new__(kind)

    obstacle = reallocation().obstacle(_discovery.discover("cpu"))
    del graph

    assert "captured CUDA graphs" in obstacle
    assert not _discovery.discover("cpu").has_graphs


class ClaimsToBeOnAGpu(torch.Tensor):
    is_cuda = True


@pytest.mark.parametrize(
    "export",
    [
        lambda tensor: tensor.__dlpack__(),
        lambda tensor: tensor[2:].__dlpack__(max_version=(1, 0)),
        lambda tensor: torch.utils.dlpack.to_dlpack(tensor),
        lambda tensor: tensor.as_subclass(ClaimsToBeOnAGpu).__cuda_array_interface__,
    ],
)
def test_exported_memory_stays_and_much_of_it_is_an_obstacle(monkeypatch, export):
    _exports.watch()
    monkeypatch.setattr(_methods, "MAX_LEFT_BEHIND", 32 << 20)
    method, tensor = reallocation(), torch.empty(64 << 20, dtype=torch.uint8)
    assert not method.obstacle(only(tensor))

    export(tensor)

    assert blocks_of(tensor) == []
    found = _discovery.discover("cpu")._replace(movable=())
    assert "exported through DLPack" in method.obstacle(found)


def test_much_memory_out_of_pythons_reach_is_an_obstacle(monkeypatch):
    monkeypatch.setattr(_methods, "MAX_LEFT_BEHIND", 32 << 20)
    method, weight = reallocation(), torch.ones(1, requires_grad=True)

    loss = weight.expand(16 << 20).exp().sum()  # Only autograd holds the 64 MiB between.

    assert "0.1GiB of its GPU memory is held outside Python" in method.obstacle(only(weight, loss))


def test_a_paged_optimizer_is_counted(monkeypatch):
    monkeypatch.setattr(_methods, "MAX_LEFT_BEHIND", 32 << 20)
    state = torch.empty(64 << 20, dtype=torch.uint8)
    state.is_paged = True  # As bitsandbytes marks it.

    assert "bitsandbytes" in reallocation().obstacle(_discovery.discover("cpu"))


def test_an_offload_that_stray_blocks_defeat_is_undone():
    device, weight = Emulated(), torch.arange(4.0)
    device.reserved_bytes = lambda _gpu: 3 << 30

    with pytest.raises(RuntimeError, match=r"keep 3\.0GiB of its GPU memory reserved"):
        _methods.Reallocation(device, print).offload(only(weight))

    assert weight.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "ask",
    [
        lambda: torch.ones(2).cuda(),
        lambda: torch.ones(2).to("cuda:1", torch.float16, non_blocking=True),
        lambda: torch.ones(2).to(0),
        lambda: torch.tensor([1, 1], device=torch.device("cuda")),
        lambda: nn.Linear(2, 2).to("cuda").weight,
    ],
)
def test_after_the_gpu_is_given_up_what_asks_for_it_gets_the_cpu(ask):
    with _cpu_fallback._OnCpu():
        assert ask().is_cpu
