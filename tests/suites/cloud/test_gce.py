"""A real server against the double of Compute Engine. An instance boots when a test says so."""

import asyncio
import os
import subprocess
import sys
import time

import aiohttp
import pytest

from harness.live import until
from tidelane.agent import fabric
from tidelane.agent.spot_notices import reader_for
from tidelane.cli.systemd import unit
from tidelane.client.transport import Transport
from tidelane.host.home import Access
from tidelane.model.fleet_views import PoolView
from tidelane.model.units import MINUTE, NEVER

pytestmark = pytest.mark.timeout(600)


def boot(live, gce, instance):
    """With nothing of the server's but the startup script. Its metadata server is the double."""
    (script := live.folder / "startup.sh").write_text(instance.boot_script)
    (program := live.folder / "tidelane").write_text(
        f'#!/bin/sh\nexec {sys.executable} -m tidelane "$@" --spot-notices=gce\n'
    )
    program.chmod(0o755)
    env = {
        "PATH": f"{live.folder}:{os.defpath}",
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        "TIDELANE_HOME": str(live.folder / "instance"),
        "TIDELANE_FOREGROUND": "1",
        "TIDELANE_METADATA_URL": gce.url,
    }
    with (live.folder / "instance.log").open("w") as log:
        live.processes["instance"] = subprocess.Popen(
            ["sh", script], env=env, stdout=subprocess.PIPE, stderr=log
        )


def test_a_job_falls_back_to_another_type_and_saves_at_the_nodes_notice(gce, live):
    scarce, saved = gce.fields["instance_type"], live.folder / "saved"
    gce.full.update((scarce, zone) for zone in gce.fields["zones"])
    gce.operation_calls = lambda: 1
    pool = {"type": "pool", "name": "burst", "emulate_gpus": True, "spot": True} | gce.fields
    pool |= {"instance_type": [scarce, gce.other_type], "setup": "export NCCL_NET=gIB NCCL_X=node"}
    keyless = pool | {"name": "keyless", "credentials_file": str(live.folder / "absent")}
    live.start("server", "server", "--port=0")
    live.client.apply([keyless, pool])
    server = Transport(Access(**live.access), 30)
    script = f"trap 'touch {saved}; exit 143' TERM; echo $NCCL_NET $NCCL_X; sleep 600 & wait"
    live.submit("train", script, gpu=1, grace="110s", env={"NCCL_X": "own"}, within="zone")

    [instance] = until(lambda: gce.held("burst"), 120)
    boot(live, gce, instance)
    until(lambda: "gIB own" in live.log("train"), 90)
    gce.metadata["preempted"] = "TRUE"

    until(saved.exists, 90)
    until(lambda: instance not in gce.held("burst"), 90)
    assert f"instance_type={gce.other_type}" in instance.boot_script
    reasons = {view.name: view.reason for view in server.call("GET", "/pools", list[PoolView])}
    assert reasons["keyless"].endswith("absent. Correct credentials_file.")
    assert "Traceback" not in live.output("server")


def test_a_node_hears_of_maintenance_and_of_preemption(gce):
    async def minutes_left():
        async with aiohttp.ClientSession(gce.url, raise_for_status=True) as metadata:
            ends_ns = await reader_for("gce")(metadata)
        return None if ends_ns == NEVER else round((ends_ns - time.time_ns()) / MINUTE)

    assert asyncio.run(minutes_left()) is None
    gce.metadata["maintenance-event"] = "TERMINATE_ON_HOST_MAINTENANCE"
    assert asyncio.run(minutes_left()) == 30
    gce.metadata["preempted"] = "TRUE"
    assert asyncio.run(minutes_left()) == 2


def test_the_agents_unit_keeps_the_network_settings_and_no_other_variable(monkeypatch):
    monkeypatch.setenv("NCCL_TUNER_CONFIG_PATH", "/opt/a b")
    monkeypatch.setenv("TIDELANE_TOKEN", "s3cret")

    text = unit("agent", env=fabric.for_the_agent())

    assert ' "NCCL_TUNER_CONFIG_PATH=/opt/a b"' in text
    assert "s3cret" not in text
