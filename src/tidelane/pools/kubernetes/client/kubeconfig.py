"""How to reach an API server. kubernetes_asyncio reads kubeconfigs and runs their plug-ins."""

import asyncio
import logging
import os
import ssl
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.config import ConfigException, load_incluster_config
from kubernetes_asyncio.config.kube_config import KubeConfigLoader, KubeConfigMerger
from yaml import YAMLError

from tidelane.model.errors import TidelaneError, suggestion

log = logging.getLogger(__name__)

REFRESH_S = 60.0
"""Token files rotate. A plug-in is run again only if its token is about to expire."""
PLUGIN_TIMEOUT_S = 30.0

Loader = Callable[[Configuration], Awaitable[None]]


class Endpoint(NamedTuple):
    url: str
    headers: dict[str, str]
    tls: ssl.SSLContext
    server_name: str | None
    proxy: str | None


class RestConfig:
    def __init__(self, new_loader: Callable[[], Loader]) -> None:
        self._new_loader, self._load = new_loader, new_loader()
        self._endpoint: Endpoint | None = None
        self._tls: ssl.SSLContext | None = None
        """Kept, since aiohttp reuses a connection only under the context that opened it."""
        self._refresh_at_s = 0.0
        self._refreshing = asyncio.Lock()

    async def endpoint(self) -> Endpoint:
        """Raises `OSError`. If a refresh fails, the last token serves until it is refused."""
        async with self._refreshing:
            if self._endpoint is None or time.monotonic() >= self._refresh_at_s:
                try:
                    self._endpoint = await self._refreshed()
                except (ConfigException, OSError, ValueError, KeyError, TypeError) as error:
                    cause = f"the kubeconfig gave no credential: {str(error) or 'it took too long'}"
                    if self._endpoint is None:
                        raise OSError(cause) from None
                    log.warning("%s", cause)
                self._refresh_at_s = time.monotonic() + REFRESH_S
            return self._endpoint

    def forget_token(self) -> None:
        self._endpoint, self._load = None, self._new_loader()

    async def _refreshed(self) -> Endpoint:
        await asyncio.wait_for(self._load(config := Configuration()), PLUGIN_TIMEOUT_S)
        tls = self._tls = self._tls or ssl.create_default_context(cafile=config.ssl_ca_cert)
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Older clusters' CAs lack a key id.
        if not config.verify_ssl:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        if config.cert_file:
            tls.load_cert_chain(config.cert_file, config.key_file)
        login = config.api_key.get("BearerToken", "").strip()
        headers = {"Authorization": login} if login else {}
        return Endpoint(str(config.host), headers, tls, config.tls_server_name, config.proxy)


def load_rest_config(kubeconfig: str | None = None, context: str | None = None) -> RestConfig:
    """A named kubeconfig; or else the pod's own account; or else the user's kubeconfig."""
    if not (kubeconfig or context) and os.environ.get("KUBERNETES_SERVICE_HOST"):
        return RestConfig(lambda: _load_service_account)
    paths = kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    try:
        return RestConfig(partial(_loader, *_merged(paths, context)))
    except OSError as error:
        raise TidelaneError(
            f"cannot read {error.filename or paths}: {error.strerror}. "
            'Name a kubeconfig on this machine with "kubeconfig: PATH".'
        ) from None
    except (ConfigException, YAMLError, AttributeError, KeyError, TypeError, ValueError):
        raise TidelaneError(
            f'{paths} is not a kubeconfig. "kubectl config view --raw --minify" prints one.'
        ) from None


async def _load_service_account(config: Configuration) -> None:
    load_incluster_config(config)


def _loader(files: KubeConfigMerger, context: str) -> Loader:
    return KubeConfigLoader(files.config, context, config_base_path=None).load_and_set


def _merged(paths: str, context: str | None) -> tuple[KubeConfigMerger, str]:
    """The library departs from kubectl in two ways, and both are put right here."""
    files = KubeConfigMerger(paths)
    if files.config is None:
        raise FileNotFoundError(0, "No such file or directory")
    names = []
    for path, file in files.config_files.items():
        context = context or file.get("current-context")  # The first file wins, not the last.
        names += [entry["name"] for entry in file.get("contexts") or ()]
        for entry in file.get("users") or ():
            plugin = (entry.get("user") or {}).get("exec")
            if plugin and "/" in plugin["command"]:  # It is relative to the file.
                plugin["command"] = str(Path(path).absolute().parent / plugin["command"])
    if context not in names:
        raise TidelaneError(
            f'{paths} has no context "{context or ""}". {suggestion(context or "", names)}'
        )
    return files, str(context)
