"""A site's script on real agents. It fails on a node while a file with that node's name exists."""

import pytest

import tidelane
from harness.live import Live, is_gone, until
from tidelane.model.errors import Forbidden


@pytest.fixture(scope="module")
def _pair(tmp_path_factory):
    with Live(tmp_path_factory.mktemp("checked")) as live:
        live.up("H100:1", gateway=False)
        live.start("b", "agent", "--name=b", "--emulate-gpus=H100:1")
        yield live


@pytest.fixture
def pair(_pair):
    yield _pair
    for workload in _pair.client.workloads():
        _pair.client.cancel(workload.id)
    _pair.client.delete("healthcheck", "site")
    for flag in _pair.folder.glob("broken-*"):
        flag.unlink()
    until(lambda: not _pair.client.workloads() and not reasons(_pair))


def check(live, run=None, **fields):
    flag = f"{live.folder}/broken-$TIDELANE_NODE"
    run = run or f"echo $TIDELANE_NODE >> {live.folder}/runs; ! cat {flag} 2>/dev/null"
    (live.folder / "runs").write_text("")
    live.client.apply([{"type": "healthcheck", "name": "site", "run": run, **fields}])


def reasons(live):
    return {node.name: node.reason for node in live.client.nodes() if node.state != "ready"}


def both_have_run(live):
    until(lambda: {*(live.folder / "runs").read_text().split()} == {"a", "b"})


def test_a_job_never_starts_on_a_node_that_has_gone_bad_since_its_last_check(pair):
    check(pair, every="1h")
    both_have_run(pair)
    pair.sleeper("blocker", gpu=1)
    [good] = pair.client.describe("blocker").gpus
    bad = "b" if good == "a" else "a"
    (pair.folder / f"broken-{bad}").write_text("looking\n/scratch is read-only\n")

    pair.submit("train", "echo ran", gpu=1, retries=0)
    until(lambda: reasons(pair) == {bad: "health check site: /scratch is read-only"})
    assert "/scratch is read-only" in pair.reaches("train", "pending").reason
    pair.client.cancel("blocker")

    assert pair.client.wait("train", timeout=30).state == "succeeded"
    assert pair.log("train").split() == ["ran"]


def test_a_job_that_fails_with_its_node_runs_again_without_a_retry(pair):
    check(pair, every="1h")
    wait = "until [ -e broken-a -o -e broken-b ]; do sleep 0.02; done"
    pair.submit("train", f"[ $TIDELANE_RESTART_COUNT = 1 ] && exit; echo up; {wait}; exit 7", gpu=1)
    until(lambda: pair.log("train"))
    [first] = pair.client.describe("train").gpus

    (pair.folder / f"broken-{first}").write_text("the link is down")

    assert pair.client.wait("train", timeout=30).state == "succeeded"
    assert list(reasons(pair)) == [first]


def test_a_node_closes_with_no_job_and_opens_when_the_check_passes_even_over_a_restart(pair):
    check(pair, every="1s", selector={"node": "a"})
    for name in "ab":
        (pair.folder / f"broken-{name}").write_text("too hot")
    until(lambda: reasons(pair) == {"a": "health check site: too hot"})
    pair.kill("a")
    pair.start("a")
    until(lambda: reasons(pair) == {"a": "health check site: too hot"})

    (pair.folder / "broken-a").unlink()

    until(lambda: not reasons(pair))


def test_a_check_that_hangs_is_killed_with_its_children_and_has_failed(pair):
    run = f"sleep 600 & echo $! >> {pair.folder}/runs; wait"
    check(pair, run, timeout="1s", selector={"node": "a"})

    until(lambda: reasons(pair) == {"a": "health check site: it took longer than 1s"})

    until(lambda: is_gone(int((pair.folder / "runs").read_text().split()[0])))


def test_a_slow_check_holds_up_no_hand_over_and_no_replica(pair):
    for name in "ab":
        pair.sleeper(f"low-{name}", gpu=1)
    check(pair, f"echo $TIDELANE_NODE >> {pair.folder}/runs; exec sleep 120", timeout="10m")
    both_have_run(pair)

    pair.sleeper("urgent", gpu=1, priority=5)
    pair.client.apply([{"type": "service", "name": "chat", "run": "echo up; exec sleep 600"}])

    assert until(lambda: pair.log("chat")) == "up\n"


def test_a_node_on_which_the_jobs_of_several_users_fail_is_closed_until_it_is_undrained(pair):
    check(pair, "true")
    users = [tidelane.Client(pair.access["url"], pair.token(name)) for name in ("bo", "cy", "di")]

    for number, user in enumerate([*users, *users[:2]]):
        job = user.submit({"name": f"j{number}", "run": f"exit {number + 1}", "node_list": "a"})
        user.wait(job.id, timeout=30)

    assert reasons(pair) == {"a": "5 jobs of 3 users failed on it in a row"}
    pair.client.undrain("a")
    assert not reasons(pair)


def test_only_an_admin_gives_nodes_a_script(pair):
    check(pair, ["/no/such/check"], selector={"node": "b"})
    member = tidelane.Client(pair.access["url"], pair.token("bob"))

    with pytest.raises(Forbidden):
        member.apply([{"type": "healthcheck", "name": "mine", "run": "true"}])

    until(lambda: "it cannot be started" in reasons(pair).get("b", ""))
