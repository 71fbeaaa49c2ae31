"""An agent that runs as root makes cgroups, and a process cannot leave one by itself."""

import json
import os
import signal

from harness.live import is_gone, until


def test_a_daemon_that_has_dropped_its_mark_is_found_in_its_cgroup(live):
    assert os.geteuid() == 0, "this test needs root"
    live.up(gateway=False)
    daemon = "setsid bash -c 'ulimit -x 1000; echo $$; exec sleep 60'"
    live.submit("ray", f"({daemon} &); exec sleep 60", cpu=0.5)
    worker = int(until(lambda: live.log("ray")))
    (note,) = live.home.glob("agents/a/tasks/*/keeper.json")

    os.kill(json.loads(note.read_text())["pid"], signal.SIGKILL)

    assert live.client.wait("ray", timeout=30).state == "failed"
    assert is_gone(worker)
