"""Both ends of the trade of a pod's service account token for one of Tidelane's."""

import asyncio
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import aiohttp
import msgspec

from tidelane.host.home import Access, home, saved_access
from tidelane.host.listening import trusting
from tidelane.model.errors import Forbidden, TidelaneError, Unauthenticated, Unavailable
from tidelane.model.identity import Identity, Role
from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.client.api import Api, ApiError
from tidelane.pools.kubernetes.controller.cache import HOLDER_TEMPLATE, ClusterCache

if TYPE_CHECKING:
    from tidelane.core.queries import ClusterState

log = logging.getLogger(__name__)

AUDIENCE = "tidelane"
RETRY_S = 0.5
_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"
_EXTRA = "authentication.kubernetes.io/"


async def identify(
    api: Api, cache: ClusterCache, state: "ClusterState", credential: str
) -> Identity:
    """The API server says whose token it is, and on which node its pod runs."""
    if not (template := cache.templates.get(HOLDER_TEMPLATE)):
        raise Unavailable(f"the pool {cache.pool} has not found the chart's pod templates yet.")
    asked = {"spec": {"token": credential, "audiences": [AUDIENCE]}}
    try:
        review: dict[str, Any] = msgspec.json.decode(await api.call("POST", _REVIEWS, asked))
    except ApiError as error:
        raise Unavailable(f"Kubernetes cannot check the token: {error}") from None
    if not review["status"].get("authenticated"):
        raise Unauthenticated(f'it is not a token of this cluster for the audience "{AUDIENCE}".')
    user = review["status"]["user"]
    extra = {key.removeprefix(_EXTRA): values[0] for key, values in user.get("extra", {}).items()}
    accounts = template.metadata.annotations
    if user["username"] == accounts.get(label_keys.GATEWAY_ACCOUNT) and "pod-name" in extra:
        return Identity(f"{extra['pod-name']}@{cache.pool}", Role.GATEWAY)
    if user["username"] != accounts.get(label_keys.AGENT_ACCOUNT) or "node-name" not in extra:
        raise Forbidden(f"{user['username']} is not a pod of the chart's agent or gateway.")
    name = cache.prefix + extra["node-name"]
    if name not in cache.offered:
        raise Unavailable(f"the node {name} is not labelled {label_keys.POOL}={cache.pool}.")
    if name in state.nodes and state.nodes[name].pool != cache.pool:
        raise Forbidden(f'another node is called {name}. Give this pool a "node_prefix".')
    return Identity(name, Role.AGENT)


async def join(url: str, pool: str, token_file: Path) -> None:
    """Leave a token in the state folder, where an agent or a gateway finds it."""
    ca_file = os.environ.get("TIDELANE_CA_FILE")
    home().mkdir(mode=0o700, parents=True, exist_ok=True)
    tls, said = trusting(ca_file) if url.startswith("https") else True, ""
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=30)) as session:
        while True:
            try:
                async with session.post(
                    f"{url}/api/v1/pools/{quote(pool)}/join",
                    headers={"Authorization": f"Bearer {_read(token_file)}"},
                    ssl=tls,
                ) as answer:
                    status, body = answer.status, await answer.json()
            except aiohttp.ClientConnectorCertificateError:
                advice = "Put its authority in the chart's server.ca, or its name in tls.hosts."
                status, body = 503, {"error": f"the certificate of {url} is not trusted. {advice}"}
            except (aiohttp.ClientError, OSError) as error:
                cause = getattr(error, "strerror", None) or str(error) or "it took too long"
                status, body = 503, {"error": f"no answer from {url}: {cause}"}
            if status == 200:
                return Access(url, body["token"], ca_file).save()
            if status in (401, 403):
                raise TidelaneError(f"{url} refused {token_file}: {body['error']}")
            if (saved := saved_access()) and saved.url == url:
                return None  # Work on this node must be adopted even while the server is away.
            if said != (said := body["error"]):
                log.warning("waiting for the server: %s", said)
            await asyncio.sleep(RETRY_S)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError as error:
        raise TidelaneError(f"cannot read {path}: {error.strerror}. Set --token-file.") from None
