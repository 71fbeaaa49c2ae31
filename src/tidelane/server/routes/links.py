"""Where agents and gateways connect. They learn of a bad token in words, over the link.

A leader that was frozen may wake to find an agent that has since obeyed its successor. Its old
orders would stop that agent's new jobs, so it checks that it still leads before it says a word.
"""

from fastapi import APIRouter, WebSocket

from tidelane.model.protocol import AGENT_PATH, GATEWAY_PATH, FromAgent, FromGateway
from tidelane.server.auth.roles import identify
from tidelane.server.context import Server
from tidelane.server.links.peer import Peer

router = APIRouter()


@router.websocket(AGENT_PATH)
async def agent(server: Server, socket: WebSocket) -> None:
    async def talk(peer: Peer) -> None:
        server.leader.confirm()
        await server.agents.talk(peer, await identify(socket))

    await Peer(socket, FromAgent, server.leader.servers).converse(talk)


@router.websocket(GATEWAY_PATH)
async def gateway(server: Server, socket: WebSocket) -> None:
    async def talk(peer: Peer) -> None:
        server.leader.confirm()
        await server.gateways.talk(peer, await identify(socket))

    await Peer(socket, FromGateway, server.leader.servers).converse(talk)
