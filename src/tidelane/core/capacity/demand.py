"""How many replicas each service's traffic calls for."""

from collections import defaultdict
from math import ceil

from tidelane.core.dispatch import handle
from tidelane.core.state.state import State
from tidelane.model.events import DemandSeen
from tidelane.model.records import Workload
from tidelane.model.units import NEVER


class Demands:
    def __init__(self, state: State) -> None:
        self._state = state
        self.by_source: dict[str, dict[str, float]] = {}
        self._needed_until: dict[str, list[int]] = defaultdict(list)
        """For each replica of a service, the time after which it is surplus."""

    def requests(self, service: str) -> float:
        return sum(peaks.get(service, 0) for peaks in self.by_source.values())

    def replicas(self, service: Workload) -> int:
        """Up at once; down only when a replica has not been needed for its idle time-out."""
        state, spec = self._state, service.service
        needed = min(ceil(self.requests(service.id) / spec.concurrency), spec.replicas.most)
        if service.id not in self._needed_until:
            # After a restart the replicas that exist are the only memory of recent demand.
            needed = max(needed, len(state.members(service.id)))
            state.set_alarm(f"first look at {service.id}", state.now + 1 if needed else NEVER)
        fading = [min(t, state.now + spec.idle_timeout) for t in self._needed_until[service.id]]
        until = [NEVER] * needed + [at_ns for at_ns in fading[needed:] if at_ns > state.now]
        self._needed_until[service.id] = until
        state.set_alarm(f"scale {service.id}", min(until, default=NEVER))
        return min(max(len(until), spec.replicas.least), spec.replicas.most)


@handle.register
def _seen(event: DemandSeen, state: State) -> None:
    state.part(Demands).by_source[event.source] = {d.service: d.peak for d in event.demands}
