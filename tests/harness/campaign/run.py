"""One seed: five minutes of storm, then calm, in which all must come right."""

from harness.campaign.nodes import Node
from harness.campaign.server import Server
from harness.campaign.users import QUEUES, Users, Work, some_job, some_service
from harness.campaign.world import World
from harness.core import node
from tidelane.core.explain.status import status_of
from tidelane.model.changes import Change
from tidelane.model.events import Apply, Drain, Undrain
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import STAGE_RESOURCES, Phase
from tidelane.model.units import MINUTE, SECOND

STORM_S = 300
HOUR_S = 3600


def play(seed, verbose=False):
    """Raises `AssertionError` with the rule that was broken. Returns how each workload ended."""

    def tell(*news):
        for line in news:
            print(f"{world.now / SECOND % 10**6:10.3f}  {_in_words(line)}")

    world = World(seed, tell) if verbose else World(seed)
    server = Server(world)
    users, work = Users(world, server), Work(world, server)
    for number in range(world.random.randint(2, 4)):
        Node(world, server, node(f"n{number}", gpus=world.random.choice([2, 2, 4])), work)
    services = _plan_work(world, users, len(server.nodes))
    _plan_faults(world, server)
    world.run_for(STORM_S)

    world.stormy, work.endless = False, True
    world.run_for(STORM_S)
    for name in server.nodes:
        server.post(Undrain(name))
    _comes_to_rest(world, server)
    _the_books_match_the_nodes(server)

    work.endless = False
    for each in server.nodes.values():
        for task in list(each.tasks.values()):
            if task.computes:
                work.runs(each, task)
    for id_ in services:
        users.cancel(id_)
    _comes_to_rest(world, server)
    state = server.engine.state
    left = {w.name: status_of(state, w) for w in state.workloads.values() if not w.finished_ns}
    assert not left, f"rule 6: on a calm cluster, these never end: {left}"
    lost = users.acknowledged - {"queues"} - server.archive.keys()
    assert not lost | users.unanswered, f"rule 7: lost {lost}, unanswered {users.unanswered}"
    assert not state.allocations
    return {id_: (ended.outcome, ended.finished_ns) for id_, ended in server.archive.items()}


def _in_words(news):
    match news:
        case Change(after=None):
            return f"  {news.record.id} is dropped"
        case Change(after=Allocation() as a):
            return f"  {a.id} on {a.node}{list(a.devices)}: {a.stage}, order {a.order} {a.cause}"
        case Change(after=Workload() as w):
            return f"  {w.id}: attempt {w.attempt}, outcome {w.outcome} {w.note}"
        case Apply():
            return f"Apply {[each.spec.written() for each in news.submissions]}"
    return str(news)[:200]


def _plan_work(world, users, nodes):
    random = world.random
    users.apply("queues", *QUEUES)
    for number in range(random.randint(4, 12)):
        id_, at_s = f"job{number}", random.uniform(5, STORM_S * 0.7)
        world.after(at_s, at_s, users.apply, id_, some_job(random, id_, nodes))
        if random.random() < 0.2:
            world.after(at_s, at_s + 60, random.choice([users.cancel, users.pause]), id_)
    services = [f"service{number}" for number in range(random.randint(0, 2))]
    for id_ in services:
        world.after(5, 100, users.apply, id_, some_service(random, id_))
        for _ in range(5):
            world.after(20, STORM_S, users.demand, id_, random.choice([0, 0, 1, 2, 4]))
    return services


def _plan_faults(world, server):
    random = world.random
    for _ in range(random.randint(1, 6)):
        victim = random.choice(list(server.nodes.values()))
        fault = random.choice(
            [
                (server.crash,),
                (server.jump_clock, random.randint(-30, 90) * MINUTE // 3),
                (victim.lose_link, random.randint(1, 90) * SECOND),
                (victim.lose_power,),
                (server.post, Drain(victim.name)),
            ]
        )
        world.after(5, STORM_S, *fault)


def _comes_to_rest(world, server):
    """Time limits and time-outs may still be running out, but then two hours pass in silence."""
    for _ in range(12):
        moves = server.moves
        world.run_for(2 * HOUR_S)
        if server.moves == moves:
            return
    raise AssertionError("rule 5: the cluster still changes a day after its inputs stopped")


def _the_books_match_the_nodes(server):
    """Charges follow from the allocations' stages, so these must be what is on the cards."""
    books = {
        a.id: STAGE_RESOURCES[a.stage].now.gpu_memory
        for a in server.engine.state.allocations.values()
        if STAGE_RESOURCES[a.stage].goal
    }
    tasks = [task for each in server.nodes.values() for task in each.tasks.values()]
    truth = {t.allocation.id: t.fills_memory for t in tasks if t.status.phase is not Phase.EXITED}
    assert books == truth, f"rule 8: the books say {books}, the nodes {truth}"
    for task in tasks:
        booked = server.engine.state.allocations[task.allocation.id]
        assert STAGE_RESOURCES[booked.stage].now.compute or not task.computes, (
            f"rule 8: {booked} is unpaid"
        )
