import importlib
import os
import sys
from itertools import combinations
from types import SimpleNamespace

import pytest

from harness.cards import FAKE_NVML, Cards
from tidelane.agent.devices import Declared, visibility
from tidelane.agent.discovery import find_devices
from tidelane.agent.reflex import Reflex
from tidelane.agent.sampler import Sampler
from tidelane.model.hardware import Device, DeviceLink, Hardware
from tidelane.model.reports import Status
from tidelane.model.states import Phase

ME, PARENT = os.getpid(), os.getppid()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def forget():
        for name in [n for n in sys.modules if n.startswith(("pynvml", "tidelane.agent.nvml"))]:
            del sys.modules[name]

    def make(*described, allowed=None):
        cards = Cards(tmp_path, *described)
        monkeypatch.setenv("FAKE_NVML", cards.env["FAKE_NVML"])
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allowed or cards.env["CUDA_VISIBLE_DEVICES"])
        return cards, importlib.import_module("tidelane.agent.nvml").Nvml()

    forget()
    monkeypatch.syspath_prepend(FAKE_NVML)
    yield make
    forget()


def task(id_, pid):
    running, status = SimpleNamespace(pids=lambda: [pid]), Status(id_, Phase.RUNNING)
    return SimpleNamespace(
        id=id_, devices=(0,), running=running, status=status, replica=None, refresh=lambda: None
    )


def test_all_28_pairs_behind_an_nvswitch_are_linked(machine):
    _, nvml = machine(*[{"lanes": ["switch"] * 18}] * 8)

    links = nvml.hardware().links

    assert [links[a][b] for a, b in combinations(range(8), 2)] == [DeviceLink.NVLINK + 17] * 28


def test_bridged_pairs_dead_lanes_and_numa_nodes_are_told_apart(machine):
    _, nvml = machine({"lanes": [1, 1, None]}, {"lanes": [0, 0, None]}, {}, {"numa": 1})

    hardware = nvml.hardware()

    assert hardware.links[0][1:] == (DeviceLink.NVLINK + 1, DeviceLink.NUMA_NODE, DeviceLink.SYSTEM)
    assert [(d.numa, d.memory_mib) for d in hardware.devices] == [(0, 81920)] * 3 + [(1, 81920)]


def test_slices_take_the_place_of_their_card_and_all_go_by_uuid(machine):
    slices = [{"name": "NVIDIA H100 80GB HBM3 MIG 1g.10gb", "mib": 9984}] * 2
    _, nvml = machine({"slices": slices}, {})

    hardware = nvml.hardware()

    assert [device.memory_mib for device in hardware.devices] == [9984, 9984, 81920]
    assert visibility(nvml, hardware, [1])["CUDA_VISIBLE_DEVICES"] == "MIG-0-1-0a1b"
    assert visibility(nvml, hardware, [2])["CUDA_VISIBLE_DEVICES"] == "GPU-1-0a1b"


def test_an_agent_keeps_to_the_cards_that_it_was_given_and_can_reach(machine):
    _, nvml = machine({}, {"lost": True}, {}, {}, allowed="1, GPU-2,3")

    env = visibility(nvml, nvml.hardware(), [0, 1])

    # CUDA does not count the lost card, so its 2 would be NVML's 3.
    assert env["CUDA_VISIBLE_DEVICES"] == "GPU-2-0a1b,GPU-3-0a1b"


@pytest.mark.parametrize(
    ("facts", "fault"),
    [
        ({"xids": [13, 31, 43]}, ""),
        ({"xids": [31, 48]}, "Xid 48: an uncorrectable memory error"),
        ({"lost": True}, "it has fallen off the bus"),
        ({"rows": [0, 1, 1, 0]}, "it needs a reset to retire bad memory"),
        ({"rows": [0, 9, 0, 1]}, "it has no spare memory left for its bad rows"),
    ],
)
def test_a_card_is_faulty_for_its_own_errors_and_not_for_a_programs(machine, facts, fault):
    cards, nvml = machine({}, {})

    cards.change(1, **facts)

    assert [[reading.fault for reading in nvml.read()] for _ in range(2)] == [["", fault]] * 2


def test_time_power_and_energy_are_split_between_those_who_share_a_card(machine):
    use = {"processes": {ME: 3000, PARENT: 1000}, "busy": {ME: 20, PARENT: 60}}
    cards, nvml = machine({**use, "power_mw": 400_000, "energy_mj": 5_000_000})
    sampler = Sampler(nvml, {"a": task("a", ME), "b": task("b", PARENT)}, Reflex())
    sampler.take_in(nvml.read())
    before = sampler.heartbeat().loads

    cards.change(0, energy_mj=5_400_000)
    sampler.take_in(nvml.read())

    a, b = sampler.heartbeat().loads
    assert (a.gpu_milli, a.gpu_memory_mib, a.power_mw) == (200, 3000, 100_000)
    assert (b.gpu_milli, b.gpu_memory_mib, b.power_mw) == (600, 1000, 300_000)
    assert b.energy_mj - before[1].energy_mj == 300_000
    assert a.memory_mib > 0
    assert sampler.hardware().devices[0].foreign_mib == 0


def test_foreign_use_counts_once_it_has_been_seen_twice(machine):
    cards, nvml = machine({"processes": {ME: 3000}})
    sampler = Sampler(nvml, {"a": task("a", ME)}, Reflex())
    seen = []

    for foreign_mib in (0, 2048, 0, 2048, 2048, 0, 0):
        cards.change(0, processes={ME: 3000, PARENT: foreign_mib})
        sampler.take_in(nvml.read())
        seen.append(sampler.hardware().devices[0].foreign_mib)

    assert seen == [0, 0, 0, 0, 2048, 2048, 0]


def test_each_vendors_devices_get_their_own_variable():
    def seen(emulated):
        devices = find_devices(emulated, without_gpus=False)
        return visibility(devices, devices.hardware(), [2, 3])

    amd, ascend = seen("MI300X:4"), seen("910B:4")
    idle = visibility(Declared(), Hardware((Device("MI300X", 1, vendor="amd"),)), [])

    assert (amd["ROCR_VISIBLE_DEVICES"], amd["CUDA_VISIBLE_DEVICES"]) == ("2,3", "0,1")
    assert (ascend["ASCEND_RT_VISIBLE_DEVICES"], ascend["CUDA_VISIBLE_DEVICES"]) == ("2,3", "")
    assert (idle["ROCR_VISIBLE_DEVICES"], idle["CUDA_VISIBLE_DEVICES"]) == ("", "")
