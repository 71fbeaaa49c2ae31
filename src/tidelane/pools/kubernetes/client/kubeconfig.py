"""How to reach an API server: from a kubeconfig, or from inside its cluster."""

import asyncio
import base64
import json
import os
import ssl
import tempfile
import time
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from tidelane.model.errors import TidelaneError, suggestion

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
TOKEN_LIFE_S = 60.0
"""Token files rotate and plug-ins' tokens expire, so neither is kept for longer."""
PLUGIN_TIMEOUT_S = 30.0

Section = dict[str, Any]


class RestConfig:
    def __init__(self, cluster: Section, user: Section, folder: Path) -> None:
        self.url = str(cluster["server"]).rstrip("/")
        self.server_name: str | None = cluster.get("tls-server-name")
        self.proxy: str | None = cluster.get("proxy-url")
        self._user, self._folder = user, folder
        authority = self._material(cluster, "certificate-authority")
        self.tls = ssl.create_default_context(cadata=authority.decode() or None)
        self.tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Older clusters' CAs lack a key id.
        if cluster.get("insecure-skip-tls-verify"):
            self.tls.check_hostname, self.tls.verify_mode = False, ssl.CERT_NONE
        self._present(
            self._material(user, "client-certificate"), self._material(user, "client-key")
        )
        self._token, self._good_until_s = "", 0.0
        self._renewing = asyncio.Lock()

    async def headers(self) -> dict[str, str]:
        async with self._renewing:
            if time.monotonic() >= self._good_until_s:
                self._token = await self._fetch_token()
                self._good_until_s = time.monotonic() + TOKEN_LIFE_S
        return {"Authorization": f"Bearer {self._token}"} if self._token else {}

    def forget_token(self) -> None:
        self._good_until_s = 0.0

    async def _fetch_token(self) -> str:
        if name := self._user.get("tokenFile"):
            return str((self._folder / name).read_text().strip())
        if plugin := self._user.get("exec"):
            status = await self._ask(plugin)
            keys = ("clientCertificateData", "clientKeyData")
            self._present(*(status.get(key, "").encode() for key in keys))
            return str(status.get("token", ""))
        return str(self._user.get("token", ""))

    async def _ask(self, plugin: Section) -> Section:
        """Run a credential plug-in, such as those of EKS, GKE and AKS."""
        request: Section = {
            "apiVersion": plugin.get("apiVersion"),
            "kind": "ExecCredential",
            "spec": {},
        }
        env = {each["name"]: each["value"] for each in plugin.get("env") or ()}
        command = plugin["command"]
        process = await asyncio.create_subprocess_exec(
            self._folder / command if "/" in command else command,
            *plugin.get("args") or (),
            env={**os.environ, **env, "KUBERNETES_EXEC_INFO": json.dumps(request)},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
        )
        try:
            output, _ = await asyncio.wait_for(process.communicate(), PLUGIN_TIMEOUT_S)
            return dict(json.loads(output)["status"])
        except (ValueError, KeyError, TypeError):
            raise OSError(f"the kubeconfig's command {command} gave no credential") from None
        finally:
            if process.returncode is None:
                process.kill()

    def _material(self, section: Section, key: str) -> bytes:
        if inline := section.get(f"{key}-data"):
            return base64.b64decode(inline)
        return bytes((self._folder / section[key]).read_bytes()) if section.get(key) else b""

    def _present(self, certificate: bytes, key: bytes) -> None:
        if certificate:
            with tempfile.NamedTemporaryFile() as file:  # The ssl module reads only files.
                file.write(certificate + b"\n" + key)
                file.flush()
                self.tls.load_cert_chain(file.name)


def load_rest_config(kubeconfig: str | None = None, context: str | None = None) -> RestConfig:
    """A named kubeconfig; or else the pod's own account; or else the user's kubeconfig."""
    if not (kubeconfig or context) and (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
        port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
        url = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
        cluster = {"server": url, "certificate-authority": "ca.crt"}
        return RestConfig(cluster, {"tokenFile": "token"}, SERVICE_ACCOUNT)
    usual = os.environ.get("KUBECONFIG", "").partition(":")[0] or "~/.kube/config"
    path = Path(kubeconfig or usual).expanduser()
    try:
        config = YAML(typ="safe").load(path.read_bytes())
        chosen = _entry(path, config, "context", context or config.get("current-context", ""))
        user = _entry(path, config, "user", chosen["user"]) if chosen.get("user") else {}
        return RestConfig(_entry(path, config, "cluster", chosen["cluster"]), user, path.parent)
    except OSError as error:
        raise TidelaneError(
            f"cannot read {error.filename or path}: {error.strerror}. "
            'Name a kubeconfig on this machine with "kubeconfig: PATH".'
        ) from None
    except (YAMLError, AttributeError, KeyError, TypeError, ValueError):
        raise TidelaneError(
            f'{path} is not a kubeconfig. "kubectl config view --raw --minify" prints one.'
        ) from None


def _entry(path: Path, config: Section, kind: str, name: str) -> Section:
    entries = {entry["name"]: entry[kind] for entry in config.get(f"{kind}s") or ()}
    if name not in entries:
        raise TidelaneError(f'{path} has no {kind} "{name}". {suggestion(name, entries)}')
    return dict(entries[name] or {})
