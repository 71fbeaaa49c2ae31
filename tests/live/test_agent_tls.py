"""Certificates that are renewed under a running daemon, and agents' pinned ones."""

import asyncio
import socket
import ssl
from types import SimpleNamespace

import aiohttp
import pytest
import trustme

from harness.live import Live
from tidelane.gateway.upstream import Upstreams
from tidelane.host.listening import Listening, unchecked
from tidelane.model.reports import Contact
from tidelane.pools.kubernetes.node.daemonset import with_own_certificate
from tidelane.server.links.node_client import agent_session


def test_a_server_shows_a_renewed_certificate_and_keeps_its_last_while_one_is_half_written(
    tmp_path,
):
    authority, path = trustme.CA(), tmp_path / "own.pem"

    def renew():
        (made := authority.issue_cert("127.0.0.1")).private_key_and_cert_chain_pem.write_to_path(
            path
        )
        return ssl.PEM_cert_to_DER_cert(made.cert_chain_pems[0].bytes().decode())

    def shown():
        port = int(live.access["url"].rpartition(":")[2])
        with unchecked().wrap_socket(socket.create_connection(("127.0.0.1", port))) as connection:
            return connection.getpeercert(binary_form=True)

    with Live(tmp_path) as live:
        first = renew()
        live.start("server", "server", "--port=0", f"--tls-cert={path}", f"--tls-key={path}")
        assert shown() == first
        path.write_text("-----BEGIN")
        assert shown() == first
        assert renew() == shown()


@pytest.mark.parametrize("genuine", [True, False])
def test_an_agents_key_goes_only_to_the_certificate_that_it_announced(
    tmp_path, monkeypatch, genuine
):
    def agent(folder):
        monkeypatch.setenv("TIDELANE_HOME", str(tmp_path / folder))
        return with_own_certificate(Listening())

    announced, answering = agent("a"), agent("a" if genuine else "b")
    heard = []

    async def answer(reader, writer):
        if line := await reader.readline():
            heard.append(line)
            writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
        writer.close()

    async def call():
        url = announced.url(listener := answering.bind())
        node = SimpleNamespace(contact=Contact(proxy_url=url, proxy_key="secret"))
        state, allocation = SimpleNamespace(nodes={"a": node}), SimpleNamespace(node="a", id="x")
        async with await asyncio.start_server(answer, sock=listener, ssl=answering.tls()):
            if by_gateway := await Upstreams()._connect(url):
                by_gateway.transport.abort()
            async with agent_session(state, allocation, "") as session:
                try:
                    await session.post("")
                except aiohttp.ServerFingerprintMismatch:
                    assert not genuine
        return by_gateway is not None

    assert asyncio.run(call()) == genuine
    assert len(heard) == genuine
