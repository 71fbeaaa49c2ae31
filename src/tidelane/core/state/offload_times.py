"""What an offload will cost, learned from the ones that nodes have measured."""

from collections import deque
from statistics import median_high

from tidelane.core.state.resources import grant_mib
from tidelane.core.state.store import StateStore
from tidelane.model.records import Allocation
from tidelane.model.reports import Status
from tidelane.model.states import Phase, Stage
from tidelane.model.units import GIB, SECOND

COPY_MIB_PER_S = {"driver": GIB * 13 // 10} | dict.fromkeys(
    ("torch", "vmm", "vllm", "sglang", "none"), 40 * GIB
)
"""Rates of offload on an H100, by method. A job that attaches by itself declares none."""
SAMPLES = 5
MIN_SAMPLE_MIB = 256
"""The time of a smaller copy is mostly overhead, and says little about the link."""


class OffloadTimes:
    def __init__(self, state: StateStore) -> None:
        self._state = state
        self._boundary_ns: dict[str, int] = {}
        self._rates: dict[tuple[str, str], deque[int]] = {}
        """The last few, by node and method."""
        state.watch(Allocation, self._forget_ended)

    def offload_ns(self, allocation: Allocation) -> int:
        """The wait for a step boundary, and the copy."""
        key = self._key(allocation)
        rate = median_high(self._rates[key]) if key in self._rates else COPY_MIB_PER_S[key[1]]
        copy_ns = self._per_gpu_mib(allocation) * SECOND // rate
        return self._boundary_ns.get(allocation.id, 0) + copy_ns

    def take_in(self, allocation: Allocation, status: Status) -> None:
        if status.boundary_ns:
            self._boundary_ns[allocation.id] = status.boundary_ns
        done = allocation.stage is Stage.OFFLOADING and status.phase is Phase.OFFLOADED
        if done and status.copy_ns and self._per_gpu_mib(allocation) >= MIN_SAMPLE_MIB:
            key = self._key(allocation)
            # The default stays as a sample, so that one slow copy does not close the rung for good.
            rates = self._rates.setdefault(key, deque([COPY_MIB_PER_S[key[1]]], SAMPLES))
            rates.append(max(self._per_gpu_mib(allocation) * SECOND // status.copy_ns, 1))

    def _key(self, allocation: Allocation) -> tuple[str, str]:
        method = self._state.workloads[allocation.workload].spec.offload
        return allocation.node, "torch" if method == "none" else method

    def _per_gpu_mib(self, allocation: Allocation) -> int:
        """Each GPU copies over its own link."""
        card = self._state.nodes[allocation.node].hardware.devices[allocation.devices[0]]
        measured_mib = -(-allocation.state_mib // len(allocation.devices))
        return measured_mib or grant_mib(allocation.shape, card.memory_mib)

    def _forget_ended(self, before: Allocation | None, after: Allocation | None) -> None:
        if before and not after:
            self._boundary_ns.pop(before.id, None)
