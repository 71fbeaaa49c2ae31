"""Webhooks to an HTTP server, and e-mail to aiosmtpd, both on loopback."""

import email
import email.policy
import json
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from harness.live import Live, until
from harness.teams import User
from tidelane.model.errors import Forbidden, Refused
from tidelane.model.specs.parsing import parse_spec

AUTHORITY = trustme.CA()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Live(tmp_path_factory.mktemp("notifications")) as live:
        AUTHORITY.cert_pem.write_to_path(live.folder / "ca.pem")
        live.env["SSL_CERT_FILE"] = str(live.folder / "ca.pem")
        yield live.up(gateway=False)


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        status = self.server.status
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append((self.path, status, message))
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hooks(cluster):
    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        server.status, server.calls = 200, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        cluster.client.apply([{"type": "notifier", "name": "chat", "webhooks": f"{server.url}/ml"}])
        yield server
        server.shutdown()


class Mailbox:
    """It turns each address away once, as greylisting does."""

    def __init__(self):
        self.messages, self._seen = [], set()

    async def handle_RCPT(self, _server, _session, envelope, address, _options):
        if address not in self._seen:
            self._seen.add(address)
            return "451 try again later"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, _server, _session, envelope):
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        self.messages.append((envelope.rcpt_tos, message))
        return "250 OK"


@pytest.fixture
def mailbox(cluster):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    AUTHORITY.issue_cert("127.0.0.1").configure_cert(context)
    server = Controller(
        Mailbox(),
        "127.0.0.1",
        port,
        ready_timeout=60,
        tls_context=context,
        require_starttls=True,
        auth_required=True,
        authenticator=lambda *given: AuthResult(success=given[-1].password == b"correct-horse"),
    )
    server.start()
    User(cluster).call("PUT", "/secrets/smtp", {"value": "correct-horse"}, answer=bytes)
    smtp = {"smtp_host": "127.0.0.1", "smtp_port": port, "smtp_user": "tidelane"}
    smtp |= {"smtp_password_secret": "smtp", "sender": "jobs@lab.example"}
    cluster.client.apply(
        [{"type": "notifier", "name": "mail", "email_domains": "lab.example", **smtp}]
    )
    yield server.handler
    server.stop()


def undelivered(client, job):
    return [
        event.reason for event in client.describe(job.id).events if event.event == "undelivered"
    ]


def test_a_webhook_is_tried_until_it_answers_even_after_a_crash(cluster, hooks):
    hooks.status = 503
    job = cluster.submit("train", "exit 3", notify={"webhook": f"{hooks.url}/ml/train"})
    until(lambda: len(hooks.calls) > 1)
    port = cluster.access["url"].rpartition(":")[2]
    cluster.kill("server")
    hooks.status = 200
    cluster.start("server", "server", f"--port={port}")

    [message] = until(lambda: [message for _, status, message in hooks.calls if status == 200])

    assert message["text"] == f"Job train ({job.id}) failed: exited with code 3."
    assert (message["event"], message["job"]["exit_code"]) == ("failed", 3)
    assert {each["id"] for *_, each in hooks.calls} == {message["id"]}


def test_a_member_cannot_send_a_webhook_anywhere_else(cluster, hooks):
    ada, hooks.status = User(cluster, "ada"), 307
    with pytest.raises(Refused, match="no notifier allows"):
        ada.submit("direct", notify={"webhook": f"{hooks.url}/admin"})
    with pytest.raises(Forbidden):
        ada.apply({"type": "notifier", "name": "mine", "webhooks": hooks.url})
    ada.call("PUT", "/secrets/hook", {"value": f"{hooks.url}/ml"}, answer=bytes)
    swapped = ada.submit(
        "swapped", hold=True, notify={"when": "cancelled", "webhook_secret": "hook"}
    )
    ada.call("PUT", "/secrets/hook", {"value": f"{hooks.url}/admin"}, answer=bytes)
    moved = ada.submit(
        "moved", hold=True, notify={"when": "cancelled", "webhook": f"{hooks.url}/ml"}
    )

    ada.client.cancel_jobs()

    assert "no notifier allows" in until(lambda: undelivered(ada.client, swapped))[0]
    assert "status 307" in until(lambda: undelivered(ada.client, moved))[0]
    assert [path for path, *_ in hooks.calls] == ["/ml"]


def test_a_prefix_allows_only_what_lies_below_it():
    notifier = parse_spec({"type": "notifier", "name": "n", "webhooks": "https://h.example/ml/"})
    allowed = ["https://h.example/ml", "https://H.example:443/ml/a?key=%2F"]
    others = ["http://h.example/ml", "https://h.example:8443/ml", "https://h.example.x.example/ml"]
    others += ["https://h.example@x.example/ml", "https://h.example\\@x.example/ml"]
    paths = ["", "/mlx", "?/ml", "/ml/../a", "/ml/%2e%2e/a", "/ml/%252e%252e/a", "/ml/a\nb"]
    others += [f"https://h.example{path}" for path in paths]

    assert list(filter(notifier.allows_webhook, allowed + others)) == allowed


def test_mail_is_tried_again_and_a_jobs_name_stays_text(cluster, mailbox):
    name = "naïve\r\nBcc: eve@lab.example =?utf-8?q?=0D=0AX-Forged:_1?="
    notify = {"when": "cancelled", "email": ["ada", "ada@outside.example"]}
    job = cluster.submit("odd", "true", hold=True, slurm={"job_name": name}, notify=notify)
    assert "no notifier may write to ada@outside.example" in job.warnings[0]

    cluster.client.cancel(job.id)

    [(recipients, message)] = until(lambda: mailbox.messages)
    assert recipients == ["ada@lab.example"]
    assert message["Subject"] == f"Job {name} ({job.id}) was cancelled".replace("\r\n", "  ")
    assert not {"Bcc", "X-Forged"} & set(message.keys())
    assert f"tidelane logs {job.id}" in message.get_content()
    assert "ada@outside.example" in until(lambda: undelivered(cluster.client, job))[0]
