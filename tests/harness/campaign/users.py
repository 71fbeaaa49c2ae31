"""What users ask for, and what their programs do."""

from harness.core import job, queue, service
from tidelane.model.errors import TidelaneError
from tidelane.model.events import Apply, Cancel, DemandSeen, SetHeld, Submission
from tidelane.model.reports import Demand
from tidelane.model.specs.parsing import parse_spec

QUEUES = [queue("a", guarantee=2), queue("b", guarantee=1, weight=2), queue("c", limit=8)]


def some_job(random, name, nodes):
    """Any that fits the smallest fleet, once that is empty."""
    fields = {
        "gpu": random.choice([0.25, 0.5, 1, 1, 1, 2, 2]),
        "priority": random.choice([0, 0, 1, 5]),
        "queue": random.choice("abc"),
        "offload": random.choice(["torch", "none"]),
        "preemption": random.choice(["suspend", "suspend", "evict"]),
        "retries": random.choice([0, 3]),
        "grace": "5s",
    }
    if fields["gpu"] >= 1 and random.random() < 0.35:
        fields["nodes"] = random.choice([2, nodes, f"1..{nodes}"])
    if fields["gpu"] >= 1 and random.random() < 0.4:
        fields["gpu_memory"] = "30GiB"
    if random.random() < 0.2:
        fields["max_duration"] = "10m"
    return job(name, **fields)


def some_service(random, name):
    fields = {"replicas": random.choice(["0..3", "1..4"]), "concurrency": 1, "idle_timeout": "20s"}
    if random.random() < 0.6:
        fields["gpu_memory"] = "40GiB"
    return service(name, offload=random.choice(["vllm", "none"]), **fields)


class Users:
    def __init__(self, world, server):
        self._world, self._server = world, server
        self.acknowledged = set()
        self.unanswered = set()
        self._demands = {}
        server.on_start.append(self._report_demand)

    def apply(self, id_, *specs):
        self.unanswered.add(id_)
        self._try(id_, tuple(Submission(parse_spec(spec), id_) for spec in specs))

    def demand(self, service_id, requests):
        self._demands[service_id] = Demand(service_id, requests, requests)
        self._report_demand()

    def cancel(self, id_):
        self._insist(Cancel(id_), [False])

    def pause(self, id_):
        def resume():
            self._insist(SetHeld(id_, False), [False])

        self._server.post(SetHeld(id_, True))
        self._world.after(1, 60, resume)

    def _try(self, id_, submissions):
        """A client repeats a request under the same key until it has an answer."""

        def answered(answer):
            if not self._world.fault(0.05):
                self.unanswered.discard(id_)
                if not isinstance(answer, TidelaneError):
                    self.acknowledged.add(id_)

        if id_ in self.unanswered:
            history = (self._server.archive[id_],) if id_ in self._server.archive else ()
            event = Apply("ada", submissions, admin=True, always_new=True, history=history)
            self._server.post(event, answered)
            self._world.after(1, 10, self._try, id_, submissions)

    def _insist(self, event, done):
        if not done[0]:
            self._server.post(event, lambda _: done.__setitem__(0, True))
            self._world.after(1, 10, self._insist, event, done)

    def _report_demand(self):
        self._server.post(DemandSeen("gateway", tuple(self._demands.values())))


class Work:
    """A job's attempt ends when its first member has computed for a while without a break."""

    def __init__(self, world, server):
        self._world, self._server = world, server
        self.endless = False
        """While this is set no job ends, so that nothing but the core can change anything."""
        self._done = set()

    def launched(self, node, task):
        new = task.allocation
        assert new.workload not in self._server.archive, f"rule 7: {new.id} starts after its end"
        if not new.workload.startswith("service"):
            for _, other in self._members(new.workload):
                old = other.allocation
                apart = _attempt(old) == _attempt(new) and old.rank != new.rank
                assert other is task or apart, f"rule 7: {new.id} starts while {old.id} runs"

    def runs(self, node, task):
        allocation = task.allocation
        if _attempt(allocation) in self._done:
            node.end(task, 0)
        elif self._world.fault(0.04):
            self._world.after(0, 20, node.end, task, 1)
        elif allocation.rank == 0 and not allocation.workload.startswith("service"):
            self._world.after(5, 90, self._finish, node, task, allocation.order)

    def _finish(self, node, task, order):
        allocation = task.allocation
        if self.endless or allocation.order != order or not task.computes:
            return
        if node.tasks.get(allocation.id) is task:
            self._done.add(_attempt(allocation))
            for where, member in self._members(allocation.workload):
                if member.computes:
                    where.end(member, 0)

    def _members(self, workload):
        nodes = self._server.nodes.values()
        tasks = [(node, task) for node in nodes for task in node.tasks.values()]
        return [(n, t) for n, t in tasks if t.alive and t.allocation.workload == workload]


def _attempt(allocation):
    return allocation.id.rsplit("-", 2)[0]
