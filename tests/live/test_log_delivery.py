"""A node keeps a log until the server has all of it."""

import resource

from harness.live import until

SAY_GOODBYE = (
    "trap 'until [ -e go ]; do sleep 0.02; done; echo goodbye; exit' TERM; "
    "echo hello; sleep 600 & wait"
)


def tasks_of(live):
    return list((live.home / "agents/a/tasks").iterdir())


def test_a_log_that_the_server_could_not_write_arrives_when_it_can(live):
    live.up(gateway=False)
    server, anything = live.processes["server"].pid, resource.RLIM_INFINITY
    # The database stays below this limit, and the log does not.
    resource.prlimit(server, resource.RLIMIT_FSIZE, (4 << 20, anything))
    live.submit("talker", "head -c 5000000 /dev/zero; echo last")
    live.reaches("talker", "succeeded")
    live.submit("next", "true")
    live.reaches("next", "succeeded")

    resource.prlimit(server, resource.RLIMIT_FSIZE, (anything, anything))
    until(lambda: not tasks_of(live))
    assert live.log("talker") == "\0" * 5_000_000 + "last\n"


def test_a_log_arrives_after_its_job_has_ended_and_the_server_has_restarted(live):
    live.up(gateway=False)
    live.submit("train", SAY_GOODBYE)
    until(lambda: live.log("train"))
    live.kill("a")
    until(lambda: live.client.nodes()[0].state == "silent")
    live.client.cancel("train")
    live.client.drain("a", force=True)
    live.reaches("train", "cancelled")

    live.kill("server")
    live.start("server")
    (live.folder / "go").touch()
    live.start("a")
    until(lambda: not tasks_of(live))
    assert live.log("train") == "hello\ngoodbye\n"
