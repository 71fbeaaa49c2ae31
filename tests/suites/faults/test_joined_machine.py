"""A machine that joined one server of two, each with a certificate of its own."""

import json

import trustme

from harness.live import Live, until
from tidelane.host.listening import free_port


def test_it_finds_the_heir_when_it_restarts_while_the_server_that_invited_it_is_down(
    postgres, tmp_path
):
    authority, database, urls = trustme.CA(), postgres.fresh_database(), []
    with Live(tmp_path) as live:
        for name, home in (("one", live.home), ("two", tmp_path / "two")):
            pem = tmp_path / f"{name}.pem"
            authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
            authority.cert_pem.write_to_path(pem, append=True)
            urls.append(f"https://127.0.0.1:{(port := free_port())}")
            flags = f"--port={port}", f"--tls-cert={pem}", f"--tls-key={pem}"
            env = {"TIDELANE_HOME": str(home), "TIDELANE_DATABASE": database}
            live.start(name, "server", *flags, env=env)
        ticket = json.loads(live.cli("invite", "b", "--json").stdout)["ticket"]
        elsewhere = {"TIDELANE_HOME": str(tmp_path / "b")}
        live.start("b", "join", ticket, "--foreground", "--no-gpus", env=elsewhere)
        until(lambda: list(tmp_path.glob("b/servers/[!.]*")))

        live.kill("b")
        live.kill("one")
        live.start("b", wait=False)

        both = {"TIDELANE_URL": ",".join(urls)}
        assert live.cli("run", "--", "echo", "here", env=both).stdout == "here\n"
