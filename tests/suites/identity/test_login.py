"""`tidelane login` and the dashboard's sign-in, through a provider on loopback."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from harness.browser import chromium
from harness.identity_provider import Provider
from harness.live import Live, until
from harness.teams import User
from tidelane.host.listening import free_port
from tidelane.model.errors import Refused

TOKEN_S = 12
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture(scope="module")
def provider():
    provider = Provider()
    provider.start(f"--token-max-age={TOKEN_S}")
    yield provider
    provider.stop()


@pytest.fixture(scope="module")
def _cluster(tmp_path_factory):
    with Live(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start("server", "server", f"--port={free_port()}")
        cluster.start("a", "agent", "--name=a", "--emulate-gpus=H100:1")
        User(cluster).call("PUT", "/secrets/sso-client", {"value": "client-secret"}, bytes)
        yield cluster


@pytest.fixture
def box(_cluster, provider):
    offer(_cluster, provider)
    return _cluster


@pytest.fixture
def laptop(tmp_path):
    """The variables of a machine that has no server. Its browser does nothing."""
    return {"TIDELANE_HOME": str(tmp_path / "laptop"), "BROWSER": "true"}


def offer(box, provider, **fields):
    spec = {"type": "oidc", "name": "sso", "issuer": provider.issuer, "audience": "tidelane"}
    login = {"client_secret": "sso-client"}
    box.client.apply([spec | {"members": "group:ml", "login": login} | fields])


@contextmanager
def start(box, laptop, *arguments):
    command = [sys.executable, "-m", "tidelane", *arguments]
    with subprocess.Popen(command, env=box.env | laptop, text=True, **PIPES) as process:
        try:
            yield process
        finally:
            process.kill()


def attempt(box, provider, email):
    """What a client sends to finish a login, once its user has been to the provider."""
    begun = User(box).call("POST", "/login/start", {"provider": "sso", "back_to": "screen"})
    provider.describe(email, groups=["ml"])
    [code] = parse_qs(urlsplit(provider.authorize(begun.pop("url"), email)).query)["code"]
    return begun | {"code": code}


def token_for(box, provider, email):
    return User(box).call("POST", "/login/finish", attempt(box, provider, email))["token"]


def role_of(box, token):
    status, body = box.http(f"{box.access['url']}/api/v1/whoami", token=token)
    return json.loads(body)["role"] if status == 200 else status


def test_one_browser_signs_in_the_command_and_the_dashboard(box, provider, laptop):
    provider.describe("ada@example.com", groups=["ml"])

    def authorize():
        page.locator("input[name=sub]").fill("ada@example.com")
        page.keyboard.press("Enter")

    def logins():
        return [t for t in User(box).get("/tokens") if t["user"] == "ada@example.com"]

    with chromium() as browser, start(box, laptop, "login", box.access["url"]) as login:
        page = browser.new_page()
        page.route(lambda url: urlsplit(url).hostname != "127.0.0.1", lambda route: route.abort())
        page.goto(login.stderr.readline().split()[-1])
        authorize()
        page.get_by_text("You can close this page").wait_for()
        assert "as ada@example.com, with the role member" in login.communicate()[0]

        page.goto(f"{box.access['url']}/#/queues")
        page.get_by_role("button", name="Continue with sso").click()
        authorize()
        expect(page.get_by_text("ada@example.com · member")).to_be_visible(timeout=60_000)
        assert (page.url.endswith("/#/queues"), len(logins())) == (True, 2)

        page.get_by_role("button", name="Sign out").click()
        until(lambda: len(logins()) == 1)

    assert box.cli("logout", env=laptop).returncode == 0
    assert not logins()


def test_a_pasted_code_logs_in_and_each_cluster_gets_only_its_own_token(
    box, provider, laptop, live
):
    live.start("server", "server", "--port=0")
    provider.describe("bob@example.com", groups=["ml"])

    def user(**env):
        return json.loads(box.cli("whoami", "--json", env=laptop | env).stdout)["user"]

    with start(box, laptop, "login", box.access["url"], "--name=prod", "--no-browser") as login:
        back = provider.authorize(login.stderr.readline().split()[-1], "bob@example.com")
        login.communicate(box.http(back, token="")[1].decode().split()[-1])
    other = ("login", live.access["url"], "--name=lab", "--with-token")
    assert box.cli(*other, input="tl_wrong", env=laptop).returncode == 1
    assert box.cli(*other, input=live.token("robert"), env=laptop).returncode == 0

    assert (user(), user(TIDELANE_CLUSTER="prod")) == ("robert", "bob@example.com")
    assert box.cli("use", "prod", env=laptop).returncode == 0
    assert (user(), user(TIDELANE_URL=live.access["url"])) == ("bob@example.com", "robert")
    elsewhere = box.cli("whoami", env=laptop | {"TIDELANE_URL": provider.issuer})
    assert "no usable token" in elsewhere.stderr


def test_a_refresh_keeps_a_shell_open_and_brings_the_providers_changes(box, provider):
    staying, disabled, moved = (token_for(box, provider, f"{n}@example.com") for n in "cde")
    first_tokens_expire_s, user = time.time() + TOKEN_S, User(box, token=staying)
    provider.revoke("d@example.com")
    provider.describe("e@example.com")
    user.submit("work")
    until(lambda: user.state("work") == "running")

    with start(box, user.env, "exec", "work", "--", "cat") as shell:
        until(lambda: time.time() > first_tokens_expire_s + 3)

        assert shell.communicate("still here") == ("still here", "")
    assert [role_of(box, token) for token in (staying, disabled, moved)] == ["member", 401, 401]


def test_a_login_outlives_the_server_and_follows_its_spec_until_it_is_revoked(box, provider):
    token = token_for(box, provider, "f@example.com")

    box.kill("server")
    box.start("server")
    assert role_of(box, token) == "member"
    offer(box, provider, members=[], viewers="*")
    assert role_of(box, token) == "viewer"
    assert [secret["name"] for secret in User(box).get("/secrets")] == ["sso-client"]
    User(box).call("DELETE", "/tokens/f@example.com")
    assert role_of(box, token) == 401


def test_a_code_works_once_and_only_for_whoever_began_the_login(box, provider):
    mine, theirs, third = (attempt(box, provider, f"{name}@example.com") for name in "ghi")

    def finish(body):
        return User(box).call("POST", "/login/finish", body)

    with pytest.raises(Refused, match="begun elsewhere"):
        finish(mine | {"handle": theirs["handle"]})
    with pytest.raises(Refused, match="another attempt"):
        finish(third | {"code": theirs["code"]})
    assert finish(mine)["user"] == "g@example.com"
    with pytest.raises(Refused, match="spent"):
        finish(mine)
