"""Hosts behind emulated BMCs. A host is an agent that the test starts and kills with its power."""

import asyncio
import json
from pathlib import Path

import pytest
import trustme

from harness.bmcs import PASSWORD
from harness.live import until
from tidelane.host.listening import free_port
from tidelane.model.errors import TidelaneError
from tidelane.model.specs.parsing import parse_spec
from tidelane.pools.hosts import Hosts

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def lab(emulate, tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("bmc"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        folder / "bmc.pem"
    )
    (folder / "password").write_text(f"{PASSWORD}\n")
    emulate("harness.bmcs", "ipmi", ipmi := free_port(), folder / "switch")
    emulate("harness.bmcs", "redfish", redfish := free_port(), folder, port=redfish)
    spec = {
        "type": "pool",
        "name": "lab",
        "provider": "hosts",
        "bmc": {"r": f"https://127.0.0.1:{redfish}", "i": f"ipmi://127.0.0.1:{ipmi}?cipher=3"},
        "bmc_password_file": str(folder / "password"),
        "bmc_ca_file": str(folder / "ca.pem"),
        "idle_timeout": "2s",
        "idle_watts": 2000,
    }
    until(lambda: not list_inventory(spec).trouble, 90)
    return spec


def list_inventory(spec):
    async def look():
        hosts = Hosts(parse_spec(spec))
        try:
            return await hosts.list_instances([])
        finally:
            await hosts.close()

    return asyncio.run(look())


def both_are(spec, power):
    """The IPMI emulator is left to the server: it has one thread, and ipmitool soon gives up."""
    if Path(spec["bmc_password_file"]).with_name("switch").read_text() != power:
        return False
    [instance] = list_inventory(spec | {"bmc": {"r": spec["bmc"]["r"]}}).instances
    return instance.state == {"on": "held", "off": "gone"}[power]


def test_idle_hosts_are_powered_off_and_woken_for_a_gang(lab, live):
    def boot():
        for name in "ri":
            live.start(name, "agent", f"--name={name}", "--emulate-gpus=H100:2", wait=False)

    live.start("server", "server", "--port=0")
    boot()
    until(lambda: len(live.client.nodes()) == 2, 90)
    live.client.apply([lab])

    until(lambda: both_are(lab, "off"), 150)
    live.kill("r")
    live.kill("i")
    until(lambda: all(node.state == "silent" for node in live.client.nodes()), 90)
    until(lambda: not json.loads(live.cli("pools", "--json").stdout)[0]["machines"], 90)
    report = json.loads(live.cli("report", "energy", "--json").stdout)
    live.submit("train", "true", gpu=2, nodes=2)
    until(lambda: both_are(lab, "on"), 150)
    boot()

    live.reaches("train", "succeeded", 90)
    declared = [line for line in report if line["source"] == "declared"]
    assert {line["node"] for line in declared} == {"r", "i"}
    for line in declared:
        assert line["kwh"] == pytest.approx(2 * line["hours_on"])
        assert line["saved_kwh"] == pytest.approx(2 * line["hours_off"])
        assert line["saved_kwh"] > 0
    assert PASSWORD not in live.cli("get").stdout + live.output("server")


def test_a_wrong_password_and_an_unknown_certificate_are_told_apart(lab, tmp_path):
    (tmp_path / "wrong").write_text("guess")

    wrong = list_inventory(lab | {"bmc_password_file": str(tmp_path / "wrong")})
    untrusted = list_inventory(lab | {"bmc_ca_file": None})

    assert all("refused the login" in instance.note for instance in wrong.instances)
    assert "its certificate is not trusted" in untrusted.trouble


@pytest.mark.parametrize("name", ["password", "-"])
def test_a_missing_password_file_is_named_with_the_place_where_it_was_sought(
    lab, name, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)

    with pytest.raises(
        TidelaneError, match=f"^bmc_password_file, on the server: {tmp_path}/{name}"
    ):
        list_inventory(lab | {"bmc_password_file": name})
