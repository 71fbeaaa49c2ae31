"""A server that reaches its identity provider and its Prometheus only through a proxy."""

import socket
import time

import jwt
import pytest
import trustme
from cryptography.hazmat.primitives.asymmetric import ec

from harness.live import until
from harness.teams import User
from harness.web_double import json_service, proxy_to


@pytest.fixture
def behind_proxy(live):
    """Yields a URL at which nothing listens, and a way to answer for it beyond the proxy."""
    authority, answers = trustme.CA(), []
    authority.cert_pem.write_to_path(live.folder / "ca.pem")
    live.env = {k: v for k, v in live.env.items() if not k.lower().endswith("_proxy")}
    with (
        socket.socket() as closed,
        json_service(
            lambda request: answers[0](request), authority.issue_cert("127.0.0.1")
        ) as port,
        proxy_to(port) as proxy,
    ):
        closed.bind(("127.0.0.1", 0))
        live.env["HTTPS_PROXY"] = proxy
        yield f"https://127.0.0.1:{closed.getsockname()[1]}", answers.append


def test_signing_keys_come_through_the_proxy(live, behind_proxy):
    (issuer, answer_with), key = behind_proxy, ec.generate_private_key(ec.SECP256R1())
    keys = [jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), as_dict=True)]
    answer_with(lambda _: (200, {"issuer": issuer, "jwks_uri": f"{issuer}/keys", "keys": keys}))
    live.start("server", "server", "--port=0", env={"SSL_CERT_FILE": str(live.folder / "ca.pem")})
    spec = {"type": "oidc", "name": "sso", "issuer": issuer, "audience": "a", "members": "*"}
    live.client.apply([spec])
    claims = {"iss": issuer, "aud": "a", "exp": time.time() + 600, "email": "ada@example.com"}

    caller = User(live, token=jwt.encode(claims, key, "ES256")).get("/whoami")

    assert caller["role"] == "member"


def test_prometheus_gets_the_current_token_and_its_refusals_are_shown(live, behind_proxy):
    (url, answer_with), token = behind_proxy, live.folder / "token"

    def prometheus(request):
        login = request.headers["Authorization"], request.headers["X-Scope-OrgID"]
        if login != ("Bearer new", "lab"):
            return 401, "Unauthorized"
        data = {"resultType": "vector", "result": [{"value": [time.time(), "3"]}]}
        return 200, {"status": "success", "data": data, "warnings": ["store eu-1 is down"]}

    answer_with(prometheus)
    token.write_text("old\n")
    settings = {"URL": url, "TOKEN_FILE": token, "TENANT": "lab", "CA_FILE": live.folder / "ca.pem"}
    env = {f"TIDELANE_PROMETHEUS_{name}": str(value) for name, value in settings.items()}
    live.start("server", "server", "--port=0", env=env)
    live.client.apply([{"type": "service", "name": "chat", "run": "true", "demand_query": "up"}])

    until(lambda: "refused the login with HTTP status 401" in live.output("server"))
    token.write_text("new\n")
    until(lambda: "partial answer: store eu-1 is down" in live.output("server"), within=90)
