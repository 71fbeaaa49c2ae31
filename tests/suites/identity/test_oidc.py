"""Signing in through a real OpenID Connect provider on loopback."""

import http.client
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import parse_qs, urlencode, urlsplit

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from harness.live import Live, until
from harness.teams import User
from tidelane.host.listening import free_port
from tidelane.model.errors import Forbidden, Refused, Unauthenticated, Unavailable

PACKAGES = Path(__file__).parents[3] / ".testbeds/identity"
FORM = "application/x-www-form-urlencoded"


class Provider:
    """Each start makes a new signing key."""

    def __init__(self):
        self.port = free_port()
        self.issuer = f"http://127.0.0.1:{self.port}"

    def start(self, *flags):
        command = [sys.executable, "-m", "oidc_provider_mock", f"--port={self.port}", *flags]
        self.process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(PACKAGES)})
        until(self._listens, within=120)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def sign_in(self, email, client="tidelane", **claims):
        """The code flow, as a browser and a client would go through it."""
        self._call(
            "PUT", f"/users/{email}", json.dumps({"email": email, **claims}), "application/json"
        )
        app = {"client_id": client, "redirect_uri": "http://127.0.0.1/back"}
        query = urlencode({**app, "response_type": "code", "scope": "openid email profile"})
        headers, _ = self._call(
            "POST", f"/oauth2/authorize?{query}", urlencode({"sub": email}), FORM
        )
        [code] = parse_qs(urlsplit(headers["Location"]).query)["code"]
        grant = {**app, "client_secret": "any", "grant_type": "authorization_code", "code": code}
        return json.loads(self._call("POST", "/oauth2/token", urlencode(grant), FORM)[1])[
            "id_token"
        ]

    def _call(self, method, path, body, kind):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, path, body, {"Content-Type": kind})
            answer = connection.getresponse()
            return answer.headers, answer.read()

    def _listens(self):
        assert self.process.poll() is None, "run testbeds/identity/install first"
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True


@pytest.fixture(scope="module")
def provider():
    provider = Provider()
    provider.start()
    yield provider
    provider.stop()


@pytest.fixture(scope="module")
def _cluster(tmp_path_factory):
    with Live(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster.up()


@pytest.fixture
def box(_cluster, provider):
    trust(_cluster, provider)
    return _cluster


def trust(box, provider, **fields):
    roles = {"admins": "group:ops", "members": "group:ml", "viewers": "guest@example.com"}
    spec = {"type": "oidc", "name": "sso", "issuer": provider.issuer, "audience": "tidelane"}
    box.client.apply([spec | roles | fields])


def whoami(box, token):
    return User(box, token=token).get("/whoami")


@pytest.mark.parametrize(
    ("email", "groups", "role"),
    [
        ("ada@example.com", ["ml", "ops"], "admin"),
        ("bob@example.com", ["ml"], "member"),
        ("guest@example.com", [], "viewer"),
    ],
)
def test_groups_give_the_role(box, provider, email, groups, role):
    caller = whoami(box, provider.sign_in(email, groups=groups))

    assert (caller["user"], caller["groups"], caller["role"]) == (email, groups, role)


def test_groups_open_queues_and_the_gateway_takes_the_token(box, provider):
    box.client.apply([{"type": "queue", "name": "lab", "members": ["group:vision"]}])
    url = box.serve()
    ada = User(box, token=provider.sign_in("ada@example.com", groups=["ml", "vision"]))
    bob = User(box, token=provider.sign_in("bob@example.com", groups=["ml"]))

    assert ada.submit("train", "true", queue="lab").owner == "ada@example.com"
    with pytest.raises(Refused, match="not a member of lab"):
        bob.submit("train", "true", queue="lab")
    until(lambda: box.http(url, token=ada.token)[0] == 200)


def test_who_has_no_role_or_loses_it_is_turned_away(box, provider):
    token = provider.sign_in("bob@example.com", groups=["ml"])
    assert whoami(box, token)["role"] == "member"
    with pytest.raises(Refused, match="is from single sign-on"):
        User(box).call("DELETE", "/tokens/bob@example.com")

    trust(box, provider, members=[])

    with pytest.raises(Forbidden, match="has no role here"):
        whoami(box, token)


def test_a_token_that_is_not_the_providers_word_for_this_server_is_refused(box, provider):
    genuine = provider.sign_in("ada@example.com", groups=["ops"])
    claims = jwt.decode(genuine, options={"verify_signature": False})
    header = {
        key: value for key, value in jwt.get_unverified_header(genuine).items() if key == "kid"
    }
    own_key = rsa.generate_private_key(65537, 2048)
    tokens = [
        provider.sign_in("ada@example.com", client="another-app", groups=["ops"]),
        provider.sign_in("ada@example.com", groups=["ops"], email_verified=False),
        jwt.encode(claims, own_key, "RS256", header),
        jwt.encode(claims | {"iss": "another-issuer"}, own_key, "RS256", header),
        jwt.encode(claims, "s" * 32, "HS256", header),
        jwt.encode(claims, None, "none", header),
        "a.b.c",
    ]

    for token in tokens:
        with pytest.raises(Unauthenticated):
            whoami(box, token)


def test_a_new_key_is_fetched_and_a_token_expires(box, provider):
    whoami(box, provider.sign_in("bob@example.com", groups=["ml"]))
    provider.stop()
    provider.start("--token-max-age=5")

    def accepted():
        token = provider.sign_in("bob@example.com", groups=["ml"])
        with suppress(Unauthenticated):
            return token, whoami(box, token)["expires_at"]

    token, expires_at = until(accepted)
    until(lambda: time.time() > expires_at)
    with pytest.raises(Unauthenticated, match="expired"):
        whoami(box, token)
    provider.stop()
    provider.start()


def test_a_provider_that_is_away_is_named_as_the_cause(box):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        issuer = f"http://127.0.0.1:{closed.getsockname()[1]}"
        box.client.apply([{"type": "oidc", "name": "away", "issuer": issuer, "audience": "a"}])

        with pytest.raises(Unavailable, match="cannot get the signing keys"):
            whoami(box, jwt.encode({"iss": issuer}, "s" * 32))
