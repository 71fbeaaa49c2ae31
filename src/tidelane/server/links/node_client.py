"""Calling a job's node directly, for what cannot wait for orders or must not be journaled."""

import os
from contextlib import suppress

import aiohttp

from tidelane.core.queries import ClusterState
from tidelane.host.listening import trusting
from tidelane.model.protocol import ALLOCATION_HEADER, PROXY_KEY_HEADER
from tidelane.model.records import Allocation
from tidelane.model.shell import NOTICE_PREFIX

CONNECT_S = 10.0


def agent_session(
    state: ClusterState, allocation: Allocation, prefix: str
) -> aiohttp.ClientSession:
    contact, ca_file = state.nodes[allocation.node].contact, os.environ.get("TIDELANE_CA_FILE")
    return aiohttp.ClientSession(
        f"{contact.proxy_url}/",
        connector=aiohttp.TCPConnector(ssl=trusting(ca_file) if ca_file else True),
        timeout=aiohttp.ClientTimeout(total=CONNECT_S),
        headers={PROXY_KEY_HEADER: contact.proxy_key, ALLOCATION_HEADER: prefix + allocation.id},
    )


async def tell(state: ClusterState, allocation: Allocation, text: str) -> None:
    """Into its log and its open shells, if its node can be reached."""
    with suppress(aiohttp.ClientError, OSError, KeyError, ValueError):
        async with agent_session(state, allocation, NOTICE_PREFIX) as session:
            await session.post("", data=text.encode(), allow_redirects=False)
