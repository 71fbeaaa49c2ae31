from harness.cloud import Cloud, pool
from harness.core import job, node, queue
from tidelane.core.queries import reservation_views
from tidelane.model.events import Undeclare
from tidelane.model.fleet import Instance, InstanceState, Offer


def test_no_node_is_rented_that_maintenance_would_close():
    cloud = Cloud()
    cloud.add(pool("burst"))

    cloud.submit(
        {"type": "reservation", "name": "all", "selector": {}, "lasts": "1h"}, job("train")
    )
    cloud.wait("59m")
    assert not cloud.machines()

    cloud.wait("2m")
    assert len(cloud.machines()) == 1


def test_a_count_of_gpus_takes_no_rented_instance():
    cloud = Cloud()
    cloud.add(pool("burst"))
    cloud.submit(queue("lab"), {"type": "reservation", "name": "kept", "gpu": 8, "queue": "lab"})

    cloud.submit(job("train"))
    cloud.boot()

    assert cloud.running == {"train"}


def test_a_host_that_was_chosen_for_a_count_of_gpus_is_not_powered_off():
    cloud = Cloud(node("h0"), node("h1"))
    cloud.instances["lab"] = {name: Instance(name, InstanceState.HELD) for name in ("h0", "h1")}
    spec = pool("lab", "hosts", nodes=None, bmc=dict.fromkeys(("h0", "h1"), "ipmi://bmc"))
    cloud.add(spec, Offer("h0", nodes=("h0",)), Offer("h1", nodes=("h1",)))
    cloud.run(job("other", gpus=8))
    cloud.submit(queue("own"), {"type": "reservation", "name": "kept", "gpu": 8, "queue": "own"})
    [kept] = reservation_views(cloud.state)[0].nodes

    cloud.wait("1h")
    assert not cloud.machines("returning")

    cloud.send(Undeclare("reservation", "kept"))
    cloud.wait("1h")
    assert [machine.id for machine in cloud.machines("returning")] == [kept]
