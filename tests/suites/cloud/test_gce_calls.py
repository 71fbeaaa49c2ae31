"""The calls to Compute Engine, beyond what `test_contract` asks of every cloud."""

import pytest

from harness.accounts import in_process
from harness.discovery import Violation, checked_call
from harness.gce_double import REGION, ZONES
from tidelane.model.errors import Refused, TidelaneError
from tidelane.model.specs.parsing import parse_spec
from tidelane.pools.driver import CALL_TIMEOUT_S
from tidelane.pools.gce import client
from tidelane.pools.gce.client import GceClient
from tidelane.pools.provider import Declined

OFFER = "g2-standard-48/on-demand"


@pytest.fixture
def project(gce):
    def open_client(**fields):
        spec = parse_spec({"type": "pool", "name": "burst"} | gce.fields | fields)
        spec.check_runnable()
        google = GceClient(spec, "c1", "https://head:7420")
        google.list_instances()
        return google

    with in_process(gce):
        yield open_client


def states(google):
    return {each.machine: each.state for each in google.list_instances().instances}


@pytest.mark.parametrize(
    "body", [{"nmae": "a"}, {"name": "A_b"}, {"scheduling": {"provisioningModel": "CHEAP"}}]
)
def test_the_double_refuses_what_googles_schema_forbids(body):
    with pytest.raises(Violation):
        checked_call("POST", f"projects/p/zones/{ZONES[0]}/instances", {}, body)


def test_gpus_and_their_memory_come_from_the_machine_type(project):
    types = ["a2-highgpu-8g", "a3-megagpu-8g", "a3-ultragpu-8g"]

    offers = project(instance_type=types).list_instances().offers

    found = [
        (each.hardware.devices[7].model, each.hardware.devices[7].memory_mib) for each in offers
    ]
    assert found == [("A100", 40 << 10), ("H100", 80 << 10), ("H200", 141 << 10)]


def test_a_training_node_gets_its_networks_and_policy_in_a_zone_that_has_its_type(project, gce):
    networks = {"subnet": "main", "gvnic_subnets": "second", "rdma_subnets": ["r0", "r1"]}
    google = project(instance_type="a3-ultragpu-8g", zones=[], placement_policy="tight", **networks)

    google.launch("a3-ultragpu-8g/on-demand", {"a": "ticket"})

    [insert] = gce.inserts
    assert [(each["nicType"], each["subnetwork"]) for each in insert["networkInterfaces"]] == [
        (kind, f"regions/{REGION}/subnetworks/{name}")
        for kind, name in [("GVNIC", "main"), ("GVNIC", "second"), ("MRDMA", "r0"), ("MRDMA", "r1")]
    ]
    assert insert["resourcePolicies"] == [f"regions/{REGION}/resourcePolicies/tight"]
    assert insert["zone"] == ZONES[1]


def test_a_template_keeps_what_the_pool_does_not_set(project, gce):
    boot = {"boot": True, "initializeParams": {"sourceImage": "theirs", "diskType": "pd-ssd"}}
    gce.resources[path := f"regions/{REGION}/instanceTemplates/gpu"] = {
        "properties": {
            "disks": [boot, {"type": "SCRATCH", "initializeParams": {"diskType": "local-ssd"}}],
            "metadata": {"items": [{"key": "enable-oslogin", "value": "TRUE"}]},
            "networkInterfaces": [{"subnetwork": "one"}, {"subnetwork": "two"}],
        }
    }

    project(instance_template=path, image=None, disk="500GiB").launch(OFFER, {"a": "ticket"})

    [insert] = gce.inserts
    params = insert["disks"][0]["initializeParams"]
    assert (params["sourceImage"], params["diskSizeGb"]) == ("theirs", "500")
    assert len(insert["disks"]) == len(insert["networkInterfaces"]) == 2
    assert insert["metadata"]["items"][0]["key"] == "enable-oslogin"
    assert insert["sourceInstanceTemplate"].endswith(path)
    with pytest.raises(Declined, match="notFound"):
        project(instance_template="absent").launch(OFFER, {"b": "ticket"})


def test_the_disks_that_a_template_makes_go_with_the_instance_and_others_stay(project, gce):
    boot = {"boot": True, "initializeParams": {"diskName": "golden"}}
    made = {"autoDelete": False, "initializeParams": {"resourcePolicies": ["daily"]}}
    shared = {"autoDelete": False, "source": "corpus", "mode": "READ_ONLY"}
    named = {"autoDelete": False, "initializeParams": {"diskName": "results"}}
    properties = {"disks": [boot, made, shared, named], "metadata": {"items": [{"key": "a"}]}}
    gce.resources["global/instanceTemplates/gpu"] = {"properties": properties}

    project(instance_template="gpu").launch(OFFER, {"a": "ticket"})

    boot, made, shared, _ = disks = gce.inserts[0]["disks"]
    assert [disk["autoDelete"] for disk in disks] == [True, True, False, False]
    assert "diskName" not in boot["initializeParams"]
    assert made["initializeParams"] == {
        "labels": {"tidelane-cluster": "c1", "tidelane-pool": "burst"},
        "resourcePolicies": [f"regions/{REGION}/resourcePolicies/daily"],
    }
    assert shared["source"] == f"zones/{ZONES[0]}/disks/corpus"


def test_a_shortage_that_shows_after_the_wait_is_told_and_the_next_zone_comes_first(project, gce):
    google = project()
    gce.operation_calls = lambda: 1000
    gce.full.add(("g2-standard-48", ZONES[0]))

    google.launch(OFFER, {"a": "ticket"})
    assert states(google) == {"a": "pending"}
    gce.settle()
    [ended] = google.list_instances().instances
    google.launch(OFFER, {"b": "ticket"})

    assert ended.state == "gone"
    assert "ZONE_RESOURCE_POOL_EXHAUSTED" in ended.note
    assert [(each.node, each.zone) for each in gce.held("burst")] == [("b", ZONES[1])]


def test_many_slow_launches_together_stay_within_the_drivers_time_out(project, gce):
    google = project()
    gce.operation_calls = lambda: 1000

    for node in "abcdefgh":
        google.launch(OFFER, {node: "ticket"})

    assert client.time.monotonic() < CALL_TIMEOUT_S / 2
    assert states(google) == dict.fromkeys("abcdefgh", "pending")


def test_a_gang_does_not_move_on_while_a_part_of_it_may_still_come_up(project, gce):
    google, durations = project(), iter([1000, 1, 1])
    gce.operation_calls = lambda: next(durations)
    gce.fault = lambda step: "shortage" if step == "create" and gce.inserts else None

    with pytest.raises(TidelaneError, match="EXHAUSTED") as raised:
        google.launch(OFFER, {"a": "ticket", "b": "ticket"})

    assert not isinstance(raised.value, Declined)
    assert {insert["zone"] for insert in gce.inserts} == {ZONES[0]}


def test_a_stopped_instance_is_deleted_and_an_unreachable_zone_is_not_taken_for_empty(project, gce):
    google = project()
    google.launch(OFFER, {"a": "ticket"})
    next(iter(gce.instances.values()))["status"] = "TERMINATED"

    assert states(google) == {"a": "ending"}
    gce.unreachable = ZONES[:1]
    with pytest.raises(TidelaneError, match=f"cannot list the instances in {ZONES[0]}"):
        google.list_instances()
    google.terminate({"a": ""})
    gce.settle()
    assert not gce.instances


def test_a_wrong_project_key_file_or_key_is_one_reason_without_the_key(project, gce, tmp_path):
    (garbled := tmp_path / "garbled.json").write_text(f'{{"type": "{gce.secret}"}}')

    with pytest.raises(TidelaneError, match=r"Correct region or project\.$"):
        project(project="elsewhere")
    with pytest.raises(TidelaneError, match=r"garbled\.json\. Correct credentials_file\.$"):
        project(credentials_file=str(garbled))
    gce.accepts_credentials = False
    with pytest.raises(TidelaneError, match=r"^Google did not accept the server's credentials"):
        project()


@pytest.mark.parametrize(
    "wrong",
    [
        {"tags": {"Team": "x"}},
        {"zones": "europe-west4-a"},
        {"reservations": "no-zone"},
        {"instance_template": "a b"},
        {"region": None},
    ],
)
def test_what_compute_engine_would_refuse_is_refused_in_the_spec(wrong):
    spec = {"type": "pool", "name": "p", "provider": "gce", "region": REGION}

    with pytest.raises(Refused) as refusal:
        parse_spec(spec | {"instance_type": "a", "image": "b"} | wrong).check_runnable()

    assert [problem.field for problem in refusal.value.problems] == list(wrong)
