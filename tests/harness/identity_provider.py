"""oidc-provider-mock, an OpenID Connect provider, on loopback."""

import http.client
import json
import os
import socket
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import parse_qs, urlencode, urlsplit

from harness.live import until
from tidelane.host.listening import free_port

PACKAGES = Path(__file__).parents[2] / ".testbeds/identity"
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

    def describe(self, email, **claims):
        body = json.dumps({"email": email, **claims})
        self._call("PUT", f"/users/{email}", body, "application/json")

    def revoke(self, email):
        self._call("POST", f"/users/{email}/revoke-tokens", "", FORM)

    def authorize(self, url, email):
        """Where it sends a browser whose user has signed in at that page."""
        return self._call("POST", url.removeprefix(self.issuer), urlencode({"sub": email}), FORM)[
            0
        ]["Location"]

    def sign_in(self, email, client="tidelane", **claims):
        """The code flow, as a browser and a client would go through it."""
        self.describe(email, **claims)
        app = {"client_id": client, "redirect_uri": "http://127.0.0.1/back"}
        query = urlencode({**app, "response_type": "code", "scope": "openid email profile"})
        back = self.authorize(f"/oauth2/authorize?{query}", email)
        [code] = parse_qs(urlsplit(back).query)["code"]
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
