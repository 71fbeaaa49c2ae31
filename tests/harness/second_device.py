"""A second type of device on a machine that has only a CPU, so that mixing two of them raises.

`tensor.to(DEVICE)` gives a CPU tensor whose storage is marked as lying on that device, and so is
whatever is computed from one. As on a GPU, only a copy or a scalar may cross between the two.
"""

from weakref import WeakSet

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("card")
DEVICE = torch.device("card", 0)
_CROSSING = (torch.ops.aten.copy_, torch.ops.aten.set_)


class SecondDevice(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._storages = WeakSet()
        self.allocations = 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def holds(self, tensor):
        return tensor.untyped_storage() in self._storages

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if op.overloadpacket in _CROSSING:
            return op(*args, **kwargs)
        inputs = _tensors(args, kwargs)
        places = {self.holds(tensor) for tensor in inputs if tensor.dim()}
        if len(places) > 1:
            raise RuntimeError(f"{op}: expected all tensors to be on the same device")
        asked = kwargs.get("device") == DEVICE
        if asked:
            kwargs["device"] = torch.device("cpu")
        result = op(*args, **kwargs)
        if asked or any(map(self.holds, inputs)):
            for tensor in _tensors(result):
                self.allocations += not self.holds(tensor)
                self._storages.add(tensor.untyped_storage())
        return result


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]
