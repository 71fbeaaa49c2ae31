import asyncio
import os

import pytest
import trustme
from msgspec.structs import replace

from tidelane.agent import registration
from tidelane.host.home import find_access
from tidelane.host.listening import trusting
from tidelane.model.tickets import Ticket

TICKET = Ticket("https://head:7420", "a", "once")


@pytest.fixture
def join(tmp_path, monkeypatch):
    """Returns the access with which the ticket was spent, and the one that the agent then has."""
    spent = []

    async def spend(server):
        spent.append(server.access)
        return "lasting"

    def join(ticket, **variables):
        monkeypatch.setattr(os, "environ", {"TIDELANE_HOME": str(tmp_path), **variables})
        asyncio.run(registration.redeem(ticket, tmp_path))
        return spent[-1], find_access()

    monkeypatch.setattr(registration, "_spend", spend)
    return join


def authority():
    return trustme.CA().cert_pem.bytes().decode()


def trusted(access):
    return len(trusting(access.ca_file).get_ca_certs())


@pytest.mark.parametrize("in_ticket", [0, 1])
def test_the_users_certificates_are_trusted_beside_the_tickets(join, tmp_path, in_ticket):
    (own := tmp_path / "own.pem").write_text(authority())
    ticket = replace(TICKET, certificates=authority() * in_ticket)

    accesses = join(ticket, TIDELANE_CA_FILE=str(own))

    assert [trusted(access) for access in accesses] == [1 + in_ticket] * 2


def test_variables_that_were_meant_for_another_cluster_are_passed_over(join, caplog):
    ticket = replace(TICKET, certificates=authority())

    _, access = join(ticket, TIDELANE_URL="https://other", TIDELANE_CA_FILE="/no/such.pem")

    assert (access.url, access.token, trusted(access)) == (TICKET.url, "lasting", 1)
    assert "TIDELANE_URL" in caplog.text
    assert "/no/such.pem" in caplog.text


def test_a_new_ticket_mends_a_pass_that_a_power_cut_left_empty(join, tmp_path):
    (tmp_path / "pass.json").touch()

    assert join(TICKET)[1].token == "lasting"
