"""Signing in through a real OpenID Connect provider on loopback."""

import socket
import time
from contextlib import suppress

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from harness.identity_provider import Provider
from harness.live import Live, until
from harness.teams import User
from tidelane.model.errors import Forbidden, Refused, Unauthenticated, Unavailable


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
