"""What is particular to Azure, against its double. `test_contract.py` has what all clouds share."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from azure.mgmt.compute.models import VirtualMachine

from harness.accounts import in_process, open_account
from harness.azure_double import COMPUTE, SIZES
from harness.azure_metadata import AzureMetadata
from harness.azure_schema import check
from harness.live import until
from harness.stormy_cloud import weather
from tidelane.model.errors import Refused, TidelaneError
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.units import GIB
from tidelane.pools.azure import client
from tidelane.pools.azure.client import AzureClient
from tidelane.pools.azure.sizes import size_of
from tidelane.pools.cloud.client import UnfitType
from tidelane.pools.provider import Declined

H100 = "Standard_ND96isr_H100_v5"


@pytest.fixture
def azure(tmp_path, monkeypatch):
    """Any look-up beyond loopback fails the test, as a probe of the metadata address would be."""
    resolve, strays = socket.getaddrinfo, []

    def only_loopback(host, *arguments, **options):
        if host != "127.0.0.1":
            strays.append(host)
            raise OSError(f"{host} is not the double")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    with open_account("azure", tmp_path) as account, in_process(account):
        yield account
    assert not strays


def spec_of(azure, **fields):
    return parse_spec({"type": "pool", "name": "p"} | azure.fields | fields)


def connect(azure, **fields):
    pool = AzureClient(spec_of(azure, **fields), "c1", "https://head")
    pool.list_instances()
    return pool


def launch(pool, *nodes, offer=0):
    pool.launch(pool.list_instances().offers[offer].name, dict.fromkeys(nodes, "ticket"))


def shown(pool):
    return {each.machine: (each.state, each.note) for each in pool.list_instances().instances}


def sweep(azure, pool):
    for _ in range(2):
        pool.terminate(dict.fromkeys(shown(pool), ""))
        azure.finish()


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ({}, "lacks location"),
        ({"location": 1}, "is no str"),
        ({"location": "a", "zone": "1"}, "unknown"),
        ({"location": "a", "properties": {"priority": "spot"}}, "no VirtualMachinePriorityTypes"),
        ({"location": "a", "properties": {"vmId": "a"}}, "read-only"),
        ({"location": "a", "properties": {"storageProfile": {"osDisk": {}}}}, "lacks createOption"),
    ],
)
def test_the_double_refuses_what_the_models_do(body, fault):
    with pytest.raises(AssertionError, match=fault):
        check(body, VirtualMachine, sent=True)


def test_a_gang_gets_the_fast_networks_and_its_groups(azure):
    types, image = [azure.other_type, H100], "/CommunityGalleries/g/Images/i/Versions/1"
    fields = {"scale_set": "train", "placement_group": "near", "identity": "/id", "image": image}
    pool = connect(azure, instance_type=types, infiniband=True, disk="1TiB", **fields)

    launch(pool, "a", "b")

    assert pool.list_instances().trouble.startswith(f"{azure.other_type} has no InfiniBand.")
    assert len(pool.list_instances().offers[0].hardware.devices) == 8
    assert len(azure.bodies) == 2
    for body in azure.bodies.values():
        sent = body["properties"]
        [interface] = sent["networkProfile"]["networkInterfaceConfigurations"]
        assert interface["properties"]["enableAcceleratedNetworking"]
        assert sent["virtualMachineScaleSet"]["id"] == f"{COMPUTE}/virtualMachineScaleSets/train"
        assert sent["proximityPlacementGroup"]["id"] == f"{COMPUTE}/proximityPlacementGroups/near"
        assert sent["storageProfile"]["imageReference"] == {"communityGalleryImageId": image}
        assert sent["storageProfile"]["osDisk"]["diskSizeGB"] == 1024
        assert body["identity"]["userAssignedIdentities"] == {"/id": {}}
    assert "--spot-notices=azure" in azure.held("p")[0].boot_script


def test_a_reserved_machine_is_kept_out_of_the_placement_group(azure):
    launch(connect(azure, reservations=azure.reserve(1), placement_group="near"), "a")

    [body] = azure.bodies.values()
    assert "capacityReservation" in body["properties"]
    assert "proximityPlacementGroup" not in body["properties"]


def test_a_shortage_that_shows_late_ends_the_whole_request_and_the_zone_is_tried_last(
    azure, monkeypatch
):
    pool, scarce = connect(azure), (azure.fields["instance_type"], "1")
    azure.fault = lambda step: azure.full.add(scarce) if step == "created" else None
    azure.slow = True
    monkeypatch.setattr(client, "ALLOCATION_WAIT_S", 0)
    launch(pool, "a", "b")
    assert {state for state, _ in shown(pool).values()} == {"pending"}

    azure.finish()

    assert shown(pool)["a"][0] == shown(pool)["b"][0] == "ending"
    assert "ZonalAllocationFailed" in shown(pool)["b"][1]
    sweep(azure, pool)
    launch(pool, "c")
    azure.finish()
    assert [(each.node, each.zone) for each in azure.held("p")] == [("c", "2")]


def test_a_disk_and_an_interface_that_outlast_their_machine_are_an_instance_until_deleted(azure):
    launch(connect(azure), "a")
    launch(connect(azure, name="other"), "b")
    azure.resources["disks"]["a-data-os"] = {"name": "a-data-os", "location": "eastus"}
    azure.careless = True
    azure.take_away("a")

    pool = connect(azure)
    assert shown(pool) == {"a": ("ending", "deleted in Azure")}
    sweep(azure, pool)

    assert shown(pool) == {}
    assert [len(each) for each in azure.resources.values()] == [1, 2, 1]


def test_an_interface_that_azure_holds_after_a_shortage_stops_nothing_and_goes_later(azure):
    azure.careless = azure.holds_interfaces = True
    azure.full.add((azure.fields["instance_type"], "1"))
    launch(pool := connect(azure), "a")
    azure.finish()

    assert shown(pool) == {"a": ("held", "")}
    azure.holds_interfaces = False
    pool.list_instances()

    assert [len(each) for each in azure.resources.values()] == [1, 1, 1]


def test_no_disk_or_interface_is_left_after_a_storm_in_which_machines_leave_theirs(azure, tmp_path):
    azure.careless = True

    assert weather(2, azure, tmp_path).created

    assert not any(azure.resources.values())


def test_a_machine_that_the_list_lags_behind_is_not_taken_for_gone(azure):
    launch(connect(azure), "a")
    azure.unlisted.update(azure.vms)

    assert shown(connect(azure)) == {"a": ("held", "")}


def test_a_stopped_machine_ends_and_one_whose_extension_failed_does_not(azure, monkeypatch):
    launch(pool := connect(azure), "stopped", "fine")
    azure.set_state(azure.name_of("stopped"), "Succeeded", "PowerState/deallocated")
    failed = "ProvisioningState/failed/VMExtensionProvisioningError"
    azure.set_state(azure.name_of("fine"), "Failed", failed, "PowerState/running")
    monkeypatch.setattr(client, "VIEW_EVERY_S", 0)

    assert shown(pool) == {"stopped": ("ending", "stopped in Azure"), "fine": ("held", "")}


def test_a_long_throttle_of_writes_is_kept_to_while_lists_go_on(azure):
    pool, azure.retry_after = connect(azure), 600
    azure.fault = lambda step: "throttled" if step == "create" else None

    for node in "ab":
        with pytest.raises(Declined, match=r"Azure is throttling a new machine for \d+s more"):
            launch(pool, node)

    assert [method for method, _ in azure.calls].count("PUT") == 1


def test_zones_and_regions_that_the_subscription_lacks_are_passed_over(azure):
    azure.restrictions = {
        H100: [{"type": "Location", "reasonCode": "NotAvailableForSubscription"}],
        azure.other_type: [{"type": "Zone", "restrictionInfo": {"zones": ["1"]}}],
    }

    launch(pool := connect(azure, instance_type=[H100, azure.other_type]), "a")

    assert f"cannot have {H100} in eastus" in pool.list_instances().trouble
    assert azure.held("p")[0].zone == "2"


def test_a_wrong_group_subnet_or_secret_is_one_reason(azure):
    with pytest.raises(TidelaneError, match="ResourceGroupNotFound"):
        connect(azure, resource_group="typo")
    with pytest.raises(Declined, match="InvalidResourceReference"):
        launch(connect(azure, subnet="/typo"), "a")
    os.environ["AZURE_CLIENT_SECRET"] = "mistyped"
    with pytest.raises(TidelaneError, match=r"^Microsoft Entra refused .* \(AADSTS7000215\)\.$"):
        connect(azure)
    del os.environ["AZURE_CLIENT_SECRET"]
    with pytest.raises(TidelaneError, match="the server has no Azure credentials"):
        connect(azure)


def card_of(size, **fields):
    has = [{"name": name, "value": str(value)} for name, value in SIZES[H100].items()]
    spec = parse_spec({"type": "pool", "name": "p", "provider": "azure"} | fields)
    card = size_of({"name": f"Standard_{size}", "capabilities": has}, spec).hardware.devices[0]
    return card.model, card.memory_mib // GIB, card.vendor


def test_the_gpu_is_told_from_the_name_of_the_size_or_else_by_the_pool():
    assert card_of("ND96asr_v4") == ("A100", 40, "nvidia")
    assert card_of("ND96amsr_A100_v4") == ("A100", 80, "nvidia")
    assert card_of("NC80adis_H100_v5") == ("H100 NVL", 94, "nvidia")
    assert card_of("ND96isr_MI300X_v5") == ("MI300X", 192, "amd")
    assert card_of("ND1_v9", gpu="X1:8", gpu_memory="300GiB") == ("X1", 300, "nvidia")
    with pytest.raises(UnfitType, match="Add gpu and gpu_memory"):
        card_of("ND1_v9")


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"image": "ubuntu"}, "image"),
        ({"zones": "eastus-1"}, "zones"),
        ({"infiniband": True}, "scale_set"),
    ],
)
def test_a_spec_that_azure_would_refuse_is_refused_first(azure, fields, place):
    with pytest.raises(Refused, match=place):
        spec_of(azure, **fields).check_runnable()


def test_a_job_on_a_spot_machine_saves_at_the_notice_and_ends_on_the_next(azure, live):
    live.env |= azure.environment
    live.start("server", "server", "--port=0")
    live.client.apply([spec_of(azure, spot=True, idle_timeout="1s", emulate_gpus=True).written()])
    script = f"""
        [ -e {live.folder}/saved ] && exit
        trap 'touch {live.folder}/saved; exit 143' TERM; echo ready; sleep 600 & wait
    """
    live.submit("train", script, gpu=4, workdir="/", grace="20s")

    [first] = until(lambda: azure.held("p"), 90)
    with AzureMetadata(azure.name_of(first.node)) as metadata:
        boot(live, first, metadata)
        until(lambda: "ready" in live.log("train"), 90)
        metadata.schedule("Preempt", 30)
        until(lambda: first not in azure.held("p"), 60)
        assert (live.folder / "saved").exists()
        live.kill(first.node)
        [second] = until(lambda: azure.finish() or azure.held("p"), 90)
        metadata.vm = azure.name_of(second.node)
        boot(live, second, metadata)
        live.reaches("train", "succeeded", 90)

    until(lambda: azure.finish() or not any(azure.resources.values()), 60)


def boot(live, machine, metadata):
    """With nothing of the server's but the custom data. An emulated node is told where to look."""
    (program := live.folder / "tidelane").write_text(
        f'#!/bin/sh\nexec {sys.executable} -m tidelane "$@" --spot-notices=azure\n'
    )
    program.chmod(0o755)
    env = {
        "PATH": f"{live.folder}:{os.defpath}",
        "TIDELANE_HOME": str(live.folder / machine.node),
        "TIDELANE_FOREGROUND": "1",
        "TIDELANE_METADATA_URL": metadata.url,
    }
    with Path(live.folder, f"{machine.node}.log").open("w") as log:
        live.processes[machine.node] = subprocess.Popen(
            ["sh", "-c", machine.boot_script], env=env, stdout=subprocess.PIPE, stderr=log
        )
