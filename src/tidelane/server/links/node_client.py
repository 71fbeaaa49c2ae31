"""Calling a job's node directly, for what cannot wait for orders or must not be journaled."""

import os
from contextlib import suppress

import aiohttp
import msgspec

from tidelane.core.queries import ClusterState
from tidelane.host.listening import trusting
from tidelane.model.errors import Unavailable
from tidelane.model.protocol import ALLOCATION_HEADER, PROXY_KEY_HEADER
from tidelane.model.records import Allocation
from tidelane.model.shell import EXEC_PREFIX, NOTICE_PREFIX, Exit, Open, ToCaller

CONNECT_S = 10.0
COMMAND_S = 90.0


def agent_session(
    state: ClusterState, allocation: Allocation, prefix: str
) -> aiohttp.ClientSession:
    contact, ca_file = state.nodes[allocation.node].contact, os.environ.get("TIDELANE_CA_FILE")
    url, _, pin = contact.proxy_url.partition("#")
    pinned = aiohttp.Fingerprint(bytes.fromhex(pin)) if pin else None
    return aiohttp.ClientSession(
        f"{url}/",
        connector=aiohttp.TCPConnector(ssl=pinned or (trusting(ca_file) if ca_file else True)),
        timeout=aiohttp.ClientTimeout(total=CONNECT_S),
        headers={PROXY_KEY_HEADER: contact.proxy_key, ALLOCATION_HEADER: prefix + allocation.id},
    )


async def tell(state: ClusterState, allocation: Allocation, text: str) -> None:
    """Into its log and its open shells, if its node can be reached."""
    with suppress(aiohttp.ClientError, OSError, KeyError, ValueError):
        async with agent_session(state, allocation, NOTICE_PREFIX) as session:
            await session.post("", data=text.encode(), allow_redirects=False)


async def run_inside(state: ClusterState, allocation: Allocation, command: tuple[str, ...]) -> int:
    """Returns the exit code of a short command, and drops its output."""
    with suppress(aiohttp.ClientError, OSError, TypeError):
        async with agent_session(state, allocation, EXEC_PREFIX) as session:
            node = await session.ws_connect("")
            await node.send_bytes(msgspec.msgpack.encode(Open(command)))
            while True:
                data = await node.receive_bytes(timeout=COMMAND_S)
                if isinstance(frame := msgspec.msgpack.decode(data, type=ToCaller), Exit):
                    await node.close()
                    return frame.code
    raise Unavailable(f"the server cannot reach the agent of {allocation.node}.")
