"""The provider and its pilot against real Slurm, with no server."""

import asyncio
import os
import re
import socket
import sys

import pytest

from harness.live import until
from tidelane.model.errors import TidelaneError
from tidelane.model.fleet import Machine
from tidelane.model.hardware import Hardware
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.tickets import Ticket
from tidelane.model.units import SECOND
from tidelane.pools.provider import Declined, ProviderContext
from tidelane.pools.slurm import login, open_pool, pilot_config
from tidelane.pools.slurm.pilot_config import PilotConfig, batch_script


@pytest.fixture
def pool(slurm, tmp_path, monkeypatch):
    for name, value in slurm.env.items():
        monkeypatch.setenv(name, value)

    def opened(cluster="ours", **fields):
        spec = {"type": "pool", "name": "hpc", "provider": "slurm", "sbatch_options": "--hold"}
        site = ProviderContext(cluster, "", tmp_path, ticket=str, wake=list)
        provider = open_pool(parse_spec(spec | fields), site)
        asyncio.run(provider.list_instances([]))
        return provider

    return opened


def instances(provider):
    return [
        instance
        for instance in asyncio.run(provider.list_instances([])).instances
        if instance.state != "gone"
    ]


def test_a_pilot_whose_sbatch_never_answered_is_found_and_only_ours_is(
    slurm, pool, tmp_path, monkeypatch
):
    ours, theirs = pool(), pool("theirs")
    asyncio.run(theirs.request([Machine("other", "hpc")]))
    (tmp_path / "sbatch").write_text(
        f'#!/bin/sh\n{slurm.program("sbatch")} "$@" >/dev/null\nexec sleep 120'
    )
    (tmp_path / "sbatch").chmod(0o755)

    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        patch.setattr(login, "TIMEOUT_S", 2)
        with pytest.raises(TidelaneError, match="sbatch did not answer") as failure:
            asyncio.run(ours.request([Machine("gang-0", "hpc"), Machine("gang-1", "hpc")]))

    assert not isinstance(failure.value, Declined)
    found = instances(ours)
    assert [instance.machine for instance in found] == ["gang-0", "gang-1"]
    asyncio.run(ours.terminate([Machine(x.machine, "hpc", handle=x.handle) for x in found]))
    assert (len(instances(ours)), len(instances(theirs))) == (0, 1)


def test_a_pool_that_names_no_gpu_offers_whole_nodes_and_the_network(slurm, pool, tmp_path):
    (tmp_path / "blocks.conf").write_text("BlockName=b1 Nodes=n[1-2]\nBlockName=b2 Nodes=n[3-4]\n")
    tree, blocks = pool(), pool(topology=str(tmp_path / "blocks.conf"))

    anywhere, close = asyncio.run(tree.list_instances([])).offers
    asyncio.run(tree.request([Machine("node", "hpc", offer=close.name)]))

    assert [device.model for device in anywhere.hardware.devices] == ["H100"] * 8
    assert (anywhere.alike, close.alike) == ((), ("leaf", "spine"))
    assert "Switches=1@" in slurm.run("scontrol", "show", "job", instances(tree)[0].handle).stdout
    assert asyncio.run(blocks.list_instances([])).offers[1].alike == ("block",)


def test_setup_has_the_sites_modules_and_the_python_may_lie_at_home(slurm, tmp_path, monkeypatch):
    (tmp_path / "profile").write_text('PATH=/nowhere; module() { export LOADED="$2"; }; false')
    (tmp_path / "my python").write_text('#!/bin/sh\necho "$LOADED"')
    (tmp_path / "my python").chmod(0o755)
    monkeypatch.setattr(pilot_config, "PROFILE", tmp_path / "profile")
    briefing = PilotConfig((), Hardware(cpu_milli=1000), False, None, alone_ns=SECOND)
    script = batch_script(briefing, "module load cuda", "~/my python")

    slurm.run("sbatch", f"-o{tmp_path}/log", f"--export=ALL,HOME={tmp_path}", input=script)

    until(lambda: not slurm.queue(), within=60)
    assert (tmp_path / "log").read_text() == "0: cuda\n"


def test_an_idle_pilot_leaves_when_its_server_is_gone_for_good(slurm, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        ticket = Ticket(f"http://127.0.0.1:{deaf.getsockname()[1]}", "node", "token").written()
        briefing = PilotConfig((ticket,), Hardware(cpu_milli=1000), False, None, alone_ns=SECOND)

        slurm.run("sbatch", f"-o{tmp_path}/log", input=batch_script(briefing, "", sys.executable))

        until(lambda: not slurm.queue(), within=60)
    assert "cannot be reached" in (tmp_path / "log").read_text()


def test_a_partition_with_a_topology_of_its_own_is_asked_for_that(
    slurm, pool, tmp_path, monkeypatch
):
    real = slurm.program("scontrol")
    (tmp_path / "scontrol").write_text(
        '#!/bin/sh\ncase "$*" in\n'
        f'*"show partition") {real} "$@" | sed "/=infer /s/$/ Topology=racks/" ;;\n'
        '"show topology racks") echo "BlockName=b1 Nodes=n[1-4]" ;;\n'
        f'*) exec {real} "$@" ;;\nesac\n'
    )
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def shared_labels(partition):
        return asyncio.run(pool(partition=partition).list_instances([])).offers[1].alike

    assert (shared_labels("infer"), shared_labels("train")) == (("block",), ("leaf", "spine"))


def test_a_login_nodes_filter_for_squeue_hides_no_pilot(pool, monkeypatch):
    monkeypatch.setenv("SQUEUE_PARTITION", "infer")
    monkeypatch.setattr(login, "_PASSED_ON", re.compile(".*"))  # As a profile would set it.
    ours = pool()

    asyncio.run(ours.request([Machine("node", "hpc")]))

    assert [instance.machine for instance in instances(ours)] == ["node"]
