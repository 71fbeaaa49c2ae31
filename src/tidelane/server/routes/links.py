"""Where agents and gateways connect. They learn of a bad token in words, over the link.

A leader that was frozen may wake to find an agent that has since obeyed its successor. Its old
orders would stop that agent's new jobs, so it checks that it still leads before it says a word.
"""

from fastapi import APIRouter, WebSocket

from tidelane.client.membership import WrongCluster
from tidelane.model.protocol import (
    AGENT_PATH,
    CLUSTER_HEADER,
    GATEWAY_PATH,
    FromAgent,
    FromGateway,
    Welcome,
)
from tidelane.server.auth.roles import identify
from tidelane.server.context import Context, Server
from tidelane.server.links.peer import Peer

router = APIRouter()


@router.websocket(AGENT_PATH)
async def agent(server: Server, socket: WebSocket) -> None:
    async def talk(peer: Peer) -> None:
        await _welcome(server, socket, peer)
        await server.agents.talk(peer, await identify(socket))

    await Peer(socket, FromAgent, server.leader.servers).converse(talk)


@router.websocket(GATEWAY_PATH)
async def gateway(server: Server, socket: WebSocket) -> None:
    async def talk(peer: Peer) -> None:
        await _welcome(server, socket, peer)
        await server.gateways.talk(peer, await identify(socket))

    await Peer(socket, FromGateway, server.leader.servers).converse(talk)


async def _welcome(server: Context, socket: WebSocket, peer: Peer) -> None:
    """Before the token is checked: in another cluster it is unknown, and that would mislead."""
    server.leader.confirm()
    if (theirs := socket.headers.get(CLUSTER_HEADER)) is not None:
        await peer.send(Welcome(server.fingerprint))
        if theirs not in ("", server.fingerprint):
            raise WrongCluster("the server is of another cluster.")
