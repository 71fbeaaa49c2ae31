"""What BMCs do that the emulator in the cloud suite does not."""

import asyncio
import json
from contextlib import suppress

import pytest
import trustme

from harness.web_double import json_service
from tidelane.model.errors import TidelaneError
from tidelane.model.fleet import Machine
from tidelane.model.specs.parsing import parse_spec
from tidelane.pools import hosts

SYSTEM = "/redfish/v1/Systems/1"


class Lab:
    def __init__(self, folder):
        self.folder, self.allowed, self.resets = folder, [], []
        (folder / "password").write_text("secret")

    def answer(self, request):
        if request.command == "POST":
            self.resets.append(json.loads(request.body)["ResetType"])
            return (200 if self.resets[-1] in self.allowed else 400), {}
        reset = {"target": "/reset", "ResetType@Redfish.AllowableValues": self.allowed}
        return 200, {"PowerState": "On", "Actions": {"#ComputerSystem.Reset": reset}}

    def run(self, act, name="127.0.0.1", pinned=None, **fields):
        certificate = trustme.CA().issue_cert(name)
        (pinned or certificate).cert_chain_pems[0].write_to_path(self.folder / "bmc.pem")

        async def acting(port):
            spec = {
                "type": "pool",
                "name": "lab",
                "provider": "hosts",
                "bmc": {"a": f"https://127.0.0.1:{port}{SYSTEM}"},
                "bmc_password_file": str(self.folder / "password"),
                "bmc_ca_file": str(self.folder / "bmc.pem"),
            }
            pool = hosts.Hosts(parse_spec(spec | fields))
            try:
                return await act(pool)
            finally:
                await pool.close()

        with json_service(self.answer, certificate) as port:
            return asyncio.run(acting(port))


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


async def trouble(pool):
    return (await pool.list_instances([])).trouble


def test_a_factory_certificate_is_accepted_if_it_is_the_one_in_the_file(lab):
    name, another = "idrac-abc1234", trustme.CA().issue_cert("idrac-abc1234")

    assert "bmc_check_hostname: false" in lab.run(trouble, name)
    assert lab.run(trouble, name, bmc_check_hostname=False) == ""
    assert "not trusted" in lab.run(trouble, name, another, bmc_check_hostname=False)


@pytest.mark.parametrize(
    ("allowed", "sent"),
    [
        (["On", "ForceOff"], ["GracefulShutdown", "ForceOff"]),
        (["On", "ForceOff", "PushPowerButton"], ["PushPowerButton", "ForceOff"]),
    ],
)
def test_a_bmc_without_a_graceful_shutdown_still_powers_off(lab, monkeypatch, allowed, sent):
    monkeypatch.setattr(hosts, "FORCE_AFTER_S", 0)
    monkeypatch.setattr(hosts, "RETRY_S", 0)
    lab.allowed = allowed

    async def ask_twice(pool):
        for _ in range(2):
            with suppress(TidelaneError):
                await pool.terminate([Machine("a", pool="lab", request="r")])

    lab.run(ask_twice)

    assert lab.resets == sent
