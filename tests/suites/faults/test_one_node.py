import os
import resource
from urllib.parse import urlsplit

import pytest

from harness.live import is_gone, until
from harness.wire import Wire
from tidelane.model.errors import Unavailable


def test_a_full_disk_refuses_new_work_in_words_and_loses_none(live):
    live.up(gateway=False)
    live.submit("train", "until [ -e go ]; do sleep 0.02; done; echo $$ >> runs")
    live.reaches("train", "running")

    # No file of the server's can take another byte. Unlike a small disk, this needs no root.
    server, anything = live.processes["server"].pid, resource.RLIM_INFINITY
    resource.prlimit(server, resource.RLIMIT_FSIZE, (0, anything))
    with pytest.raises(Unavailable, match="cannot write to its database"):
        live.submit("refused", "echo $$ >> runs")
    (live.folder / "go").touch()
    until((live.folder / "runs").exists)
    assert live.client.describe("train").exit_code is None
    resource.prlimit(server, resource.RLIMIT_FSIZE, (anything, anything))

    assert live.client.wait("train", timeout=60).exit_code == 0
    assert [w.name for w in live.client.workloads(finished=True)] == ["train"]
    assert len((live.folder / "runs").read_text().split()) == 1


def test_a_node_that_is_cut_off_ends_its_job_by_the_lease_even_without_its_agent(live):
    live.start("server", "server", "--port=0")
    live.client.apply([{"type": "pool", "name": "lab", "provider": "hosts", "lease": "10s"}])
    with Wire(urlsplit(live.access["url"]).port) as wire:
        env = {
            "TIDELANE_URL": f"http://127.0.0.1:{wire.port}",
            "TIDELANE_TOKEN": live.access["token"],
        }
        live.start("a", "agent", "--name=a", "--no-gpus", "--pool=lab", env=env)
        pid = live.sleeper("train")

        wire.cut()
        live.kill("a")
        assert os.path.exists(f"/proc/{pid}")
        until(lambda: is_gone(pid))

        wire.mend()
        live.start("a")
        until(lambda: len(live.log("train").split()) == 2)
        assert live.reaches("train", "running").exit_code is None
