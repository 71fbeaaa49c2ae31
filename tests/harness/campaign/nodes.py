"""Nodes as the protocol sees them, behind links that lose, repeat, delay and reorder."""

from collections import Counter
from dataclasses import dataclass

from tidelane.model.events import NodeGone, Observed
from tidelane.model.records import Allocation
from tidelane.model.reports import Status
from tidelane.model.shape import Sharing
from tidelane.model.states import STAGE_RESOURCES, Goal, Phase, Stage

_PHASES = {
    Goal.RUN: Phase.RUNNING,
    Goal.PAUSE: Phase.PAUSED,
    Goal.OFFLOAD: Phase.OFFLOADED,
    Goal.STOP: Phase.EXITED,
}


@dataclass(eq=False)
class Task:
    allocation: Allocation
    goal: Goal
    status: Status
    computes: bool = False
    fills_memory: bool = False

    @property
    def alive(self):
        return self.status.phase is not Phase.EXITED


class Node:
    def __init__(self, world, server, joined, work):
        self._world, self._server, self._joined, self._work = world, server, joined, work
        self.name = joined.node
        self.tasks = {}
        self.link = 0
        """Counts connections. What was under way on an earlier one never arrives."""
        self.linked = False
        self._powered = True
        self._cut_until_ns = self._last_orders_ns = 0
        server.nodes[self.name] = self
        self._connect(self.link)

    def lose_link(self, for_ns=0):
        self.link, self.linked = self.link + 1, False
        self._cut_until_ns = max(self._cut_until_ns, self._world.now + for_ns)
        self._world.after(0.2, 1, self._connect, self.link)
        self._world.after(2, 10, self._server.notice_silence, self, self.link)

    def lose_power(self):
        if self._powered:
            self._world.tell(f"{self.name} loses power")
            self._powered, self.tasks = False, {}
            self.lose_link()
            self._world.after(10, 60, self._confirm_gone, self.link)
            self._world.after(5, 120, setattr, self, "_powered", True)

    def send_orders(self):
        room = self._server.engine.state.node_infos.get(self.name)
        if self.linked and room and self._survives():
            orders = [a for a in room.allocations.values() if STAGE_RESOURCES[a.stage].goal]
            for _ in range(1 + self._world.fault(0.1)):
                # Orders share one TCP connection, so they come late or twice, but in order.
                at_ns = max(self._last_orders_ns, self._world.now + int(self._delay_s() * 1e9))
                self._last_orders_ns = at_ns
                self._world.at(at_ns, self._follow, self.link, orders)

    def end(self, task, exit_code, **facts):
        if task.alive and self.tasks.get(task.allocation.id) is task:
            task.computes = task.fills_memory = False
            self._report(task, Phase.EXITED, exit_code=exit_code, **facts)

    def _confirm_gone(self, link):
        if not self._powered and link == self.link:
            self._server.post(NodeGone(self.name, "its provider says that it is gone"))

    def _connect(self, link):
        if link != self.link:
            return
        if self._powered and self._server.engine and self._world.now >= self._cut_until_ns:
            self.linked = True
            self._server.post(self._joined, lambda _: self._greeted(link))
        else:
            self._world.after(2, 4, self._connect, link)

    def _greeted(self, link):
        if link == self.link:
            self.send_orders()
            for task in self.tasks.values():
                self._send(task.status)

    def _delay_s(self):
        return self._world.random.uniform(0, 8 if self._world.fault(0.1) else 0.01)

    def _survives(self):
        if self._world.fault(0.02):
            self.lose_link()
        return self.linked

    def _send(self, status):
        if self.linked and status.phase is not Phase.STARTING and self._survives():
            for _ in range(1 + self._world.fault(0.1)):
                self._world.after(
                    delay_s := self._delay_s(), delay_s, self._arrive, self.link, status
                )

    def _arrive(self, link, status):
        if link == self.link:
            self._server.post(Observed(self.name, (status,)))

    def _follow(self, link, orders):
        if link != self.link:
            return
        for allocation in orders:
            goal, task = STAGE_RESOURCES[allocation.stage].goal, self.tasks.get(allocation.id)
            if task is None:
                self._begin(Task(allocation, goal, Status(allocation.id, Phase.STARTING)))
            elif (
                task.alive
                and task.goal is not Goal.STOP
                and allocation.order > task.allocation.order
            ):
                task.allocation, task.goal = allocation, goal
                self._pursue(task)
        for id_ in self.tasks.keys() - {allocation.id for allocation in orders}:
            assert not self.tasks.pop(id_).alive, f"rule 2: {id_} was forgotten while it ran"

    def _begin(self, task):
        self.tasks[task.allocation.id] = task
        if task.goal is Goal.STOP:
            self.end(task, None, stopped=True)
        elif task.allocation.stage is not Stage.STARTING:
            self.end(task, None, fault="its node has no trace of it")
        elif self._world.fault(0.03):
            self.end(task, 127, launched=False, fault="no such file")
        else:
            self._work.launched(self, task)
            self._pursue(task)

    def _pursue(self, task):
        if task.goal is Goal.RUN:
            task.computes = task.fills_memory = True
            self._check_cards()
        longest_s = 200 if self._world.fault(0.05) else 1
        self._world.after(0.01, longest_s, self._reach, task, task.allocation.order)

    def _reach(self, task, order):
        if not (task.alive and order == task.allocation.order):
            return
        if self.tasks.get(task.allocation.id) is not task:
            return
        if task.goal is Goal.STOP:
            self.end(task, 143, stopped=True)
        elif task.goal is Goal.OFFLOAD and self._world.fault(0.1):
            self._report(task, Phase.RUNNING, fault="host memory is full")
        else:
            task.computes = task.goal is Goal.RUN
            task.fills_memory &= task.goal is not Goal.OFFLOAD
            self._report(task, _PHASES[task.goal], can_offload=task.allocation.can_offload)
            if task.computes:
                self._work.runs(self, task)

    def _report(self, task, phase, **facts):
        task.status = Status(task.allocation.id, phase, task.allocation.order, **facts)
        self._send(task.status)

    def _check_cards(self):
        used = Counter()
        for task in self.tasks.values():
            shape = task.allocation.shape
            for index in task.allocation.devices:
                card_mib = self._joined.hardware.devices[index].memory_mib
                milli, mib = shape.exclusive_milli(card_mib), shape.share_of(card_mib)[1]
                used[index, "memory"] += task.fills_memory * mib / card_mib
                for plane in (Sharing.YIELDS, Sharing.BURSTS):
                    used[index, plane] += (
                        task.computes * milli / 1000 * (shape.sharing in (plane, Sharing.SOLE))
                    )
        over = {what: share for what, share in used.items() if share > 1.000001}
        assert not over, f"rules 1 and 2: on {self.name}, {over}"
