"""Queues and what they hold."""

from fastapi import APIRouter

from tidelane.core.queries import queue_views
from tidelane.model.views import QueueView
from tidelane.server.auth.roles import Viewer
from tidelane.server.context import Server

router = APIRouter(prefix="/api/v1/queues", tags=["queues"])


@router.get("")
async def queues(server: Server, _: Viewer) -> list[QueueView]:
    return queue_views(server.state)
