import pytest
import torch
from torch import nn

from harness.trainer import Run
from tidelane.torch._pacing import DEPTH, Pacer, mark_on_gpu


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
