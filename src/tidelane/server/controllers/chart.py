"""What a leading server does because the Helm chart runs it, in the cluster that it runs in."""

import asyncio
import logging
import os
import socket
from typing import Any

import msgspec

from tidelane.host.daemon import race
from tidelane.model.errors import Refused, Unavailable
from tidelane.model.identity import KUBERNETES
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.specs.pool_kubernetes import KubernetesPoolSpec
from tidelane.pools.provider import import_slow_libraries
from tidelane.server.context import Context
from tidelane.server.submission import Submitter

log = logging.getLogger(__name__)

VARIABLE = "TIDELANE_CHART"
RETRY_S = 5.0


class Release(msgspec.Struct, frozen=True):
    name: str
    namespace: str
    pool: dict[str, Any]
    custom_resources: bool


def chart_release() -> Release | None:
    """Raises `Refused` for a pool that could never be applied, so that its rollout stops."""
    if not (text := os.environ.get(VARIABLE)):
        return None
    try:
        release = msgspec.json.decode(text, type=Release)
        parse_spec(release.pool).check_runnable()
    except msgspec.DecodeError as error:
        raise Refused(f"{VARIABLE}: {error}. Use the chart of this version.") from None
    except Refused as refusal:
        raise Refused(f"the chart's pool.spec: {refusal}") from None
    return release


async def serve_release(release: Release, context: Context) -> None:
    await import_slow_libraries(KubernetesPoolSpec.model_validate(release.pool))
    from tidelane.pools.kubernetes.client.api import Api
    from tidelane.pools.kubernetes.client.kubeconfig import load_rest_config
    from tidelane.pools.kubernetes.controller.leader_label import keep_leader_label
    from tidelane.server.controllers.custom_resources import CustomResources

    api = Api(load_rest_config())
    duties = [
        keep_leader_label(api, release.namespace, release.name, socket.gethostname()),
        _apply_pool(release, context.submitter),
    ]
    if release.custom_resources:
        duties.append(CustomResources(api, context).run())
    try:
        await race(*duties)
    finally:
        await api.close()


async def _apply_pool(release: Release, submitter: Submitter) -> None:
    """Once in a term. A change that would lose nodes is refused until the pool holds none."""
    said = ""
    while True:
        try:
            await submitter.submit(KUBERNETES, [release.pool])
        except (Refused, Unavailable) as error:
            if said != (said := str(error)):
                log.error("cannot apply the chart's pool: %s", error)
            await asyncio.sleep(RETRY_S)
        else:
            await asyncio.Event().wait()
