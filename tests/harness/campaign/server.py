"""The server's shell: it crashes on either side of a commit, and its clock jumps."""

from tidelane.core.engine import Engine
from tidelane.core.invariants import check_invariants
from tidelane.model.events import NodeSilent
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import NOMINATED, STAGE_RESOURCES, Stage
from tidelane.model.units import MILLISECOND, NEVER
from tidelane.store.codec import Batch, Decoder, batch_of, encode, key_of, latest_of

_decode = Decoder(Batch)


class Server:
    def __init__(self, world):
        self._world = world
        self.engine = Engine()
        """None while it is down."""
        self.nodes = {}
        self.skew_ns = 0
        self.archive = {}
        self.moves = 0
        """Counts the committed changes to allocations."""
        self.on_start = []
        self._disk = {}
        self._inbox = []
        self._due_ns = NEVER

    def post(self, event, answered=None):
        if self.engine:
            self._inbox.append((event, answered))
            self._step_by(self._world.now + MILLISECOND)

    def jump_clock(self, by_ns):
        self.skew_ns += by_ns
        self._step_by(self._world.now)

    def crash(self):
        if self.engine:
            self._world.tell("the server crashes")
            self.engine, self._inbox = None, []
            for node in self.nodes.values():
                node.lose_link()
            self._world.after(0.1, 20, self._start)

    def notice_silence(self, node, link):
        if self.engine and not node.linked and node.link == link:
            self.post(NodeSilent(node.name))

    def _start(self):
        self.engine = Engine(_decode(encode(Batch(list(self._disk.values())))).put)
        self._step_by(self._world.now)
        for node in self.nodes.values():
            self._world.after(10, 11, self.notice_silence, node, node.link)
        for started in self.on_start:
            started()

    def _step_by(self, time_ns):
        if time_ns < self._due_ns:
            self._due_ns = time_ns
            self._world.at(time_ns, self._step)

    def _step(self):
        world = self._world
        if world.now < self._due_ns:
            return None
        self._due_ns = NEVER
        if not self.engine:
            return None
        inbox, self._inbox = self._inbox, []
        decision = self.engine.step(world.now + self.skew_ns, [event for event, _ in inbox])
        world.tell(*(event for event, _ in inbox), *decision.changes)
        if decision.changes:
            check_invariants(self.engine.state)
            _victims_make_room_for_somebody(self.engine.state, decision)
            if world.fault(0.01):
                return self.crash()
            self._commit(decision)
            if world.fault(0.01):
                return self.crash()
        for (_, answered), answer in zip(inbox, decision.answers, strict=True):
            if answered:
                answered(answer)
        for name in sorted({c.record.node for c in decision.changes if _is_order(c)}):
            self.nodes[name].send_orders()
        if self.engine.next_step_ns != NEVER:
            self._step_by(max(self.engine.next_step_ns - self.skew_ns, world.now + MILLISECOND))
        return None

    def _commit(self, decision):
        batch = batch_of(latest_of(decision.changes))
        self._disk.update((key_of(record), record) for record in batch.put)
        for key in batch.dropped:
            self._disk.pop(key, None)
        for change in decision.changes:
            self.moves += isinstance(change.record, Allocation)
            if isinstance(after := change.after, Workload) and after.finished_ns is not None:
                first = self.archive.setdefault(after.id, after)
                assert first.finished_ns == after.finished_ns, f"rule 7: {after.name} ended twice"


def _is_order(change):
    def order(record):
        return (
            isinstance(record, Allocation)
            and STAGE_RESOURCES[record.stage].goal
            and record.order + 1
        )

    return (order(change.before) or 0) != (order(change.after) or 0)


def _victims_make_room_for_somebody(state, decision):
    """Whoever work is preempted for has its room, or has lost it to a claim that outranks it."""
    nominations = [c.after for c in decision.changes if getattr(c.after, "stage", "") in NOMINATED]
    kept = [each for each in nominations if _has_room(state, each.workload)]
    for change in decision.changes:
        before, after = change.before, change.after
        was_running = isinstance(before, Allocation) and before.stage is Stage.RUNNING
        if was_running and after and after.stage is not Stage.RUNNING and _preempted(after):
            nodes = {each.node for each in nominations if each.workload == after.preempted_by}
            assert any(each.node in nodes for each in kept), (
                f"rule 4: {after.id} was preempted for {after.preempted_by} in vain"
            )


def _has_room(state, workload):
    # One whose part of a card was free already has been bound in the same step.
    return any(m.stage in NOMINATED or m.since_ns == state.now for m in state.members(workload))


def _preempted(allocation):
    return bool(allocation.preempted_by)
