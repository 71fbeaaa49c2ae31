"""The open holdings of a node or an allocation, and the intervals that come of their changing."""

from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from tidelane.accounting.attribution import Holding, NodeCharges
from tidelane.accounting.timesheet import Interval


class Pauses(Struct, frozen=True):
    counter_ns: int = 0
    """The agent's last count of the time that the reflex has kept a job stopped."""
    owed_ns: int = 0
    """How much of that has not been refunded."""

    def after(self, counter_ns: int) -> "Pauses":
        # The count starts again with its agent.
        more_ns = counter_ns - self.counter_ns if counter_ns >= self.counter_ns else counter_ns
        return Pauses(counter_ns, self.owed_ns + more_ns)


class NodeMeter(Struct, frozen=True, omit_defaults=True):
    picture: NodeCharges = NodeCharges()
    since_ns: tuple[int, ...] = ()
    """When each holding began."""
    settled_ns: int = 0
    """The picture has not changed since, and nothing has been refunded since."""
    pauses: dict[str, Pauses] = {}
    quoted: int | None = None
    rented: bool = False

    @property
    def owes(self) -> bool:
        return any(pauses.owed_ns for pauses in self.pauses.values())

    def counted(self, counters_ns: Mapping[str, int]) -> "NodeMeter":
        fresh = {id_: self.pauses.get(id_, Pauses()).after(ns) for id_, ns in counters_ns.items()}
        return replace(self, pauses=self.pauses | fresh)

    def open_intervals(self, now_ns: int) -> list[Interval]:
        """What would be written if everything ended now."""
        return self.turned(now_ns, NodeCharges())[1]

    def turned(self, now_ns: int, picture: NodeCharges) -> tuple["NodeMeter", list[Interval]]:
        """The meter with a new picture, and the intervals that this closes."""
        now_ns = max(now_ns, self.settled_ns)
        began = dict(zip(self.picture.holdings, self.since_ns, strict=True))
        since_ns = tuple(began.pop(holding, now_ns) for holding in picture.holdings)
        closed = [i for holding, at_ns in began.items() for i in _held(holding, at_ns, now_ns)]
        pauses = {id_: Pauses(each.counter_ns) for id_, each in self.pauses.items()}
        # Agents tell how long a job was stopped, not when, so it is booked as having ended now.
        for refund in self.picture.refunds:
            if (owed := self.pauses.get(refund.job)) and owed.owed_ns:
                from_ns = max(now_ns - owed.owed_ns, self.settled_ns)
                closed += (i for each in refund.holdings for i in _held(each, from_ns, now_ns))
                pauses[refund.job] = Pauses(owed.counter_ns, owed.owed_ns - (now_ns - from_ns))
        turned = replace(self, picture=picture, since_ns=since_ns, settled_ns=now_ns, pauses=pauses)
        return turned, closed


def _held(holding: Holding, start_ns: int, end_ns: int) -> Iterator[Interval]:
    if start_ns < end_ns:
        yield Interval(holding.account, holding.workload, holding.milli, start_ns, end_ns)
