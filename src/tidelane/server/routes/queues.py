"""Queues and what they hold."""

from dataclasses import replace

from fastapi import APIRouter

from tidelane.core.queries import queue_views
from tidelane.model.views import QueueView
from tidelane.server.auth.roles import Viewer
from tidelane.server.context import Server

router = APIRouter(prefix="/api/v1/queues", tags=["queues"])


@router.get("")
async def queues(server: Server, _: Viewer) -> list[QueueView]:
    await server.monitor.update_index()
    pending = server.monitor.workload_index.pending_by_queue()
    return [replace(queue, pending=pending[queue.name]) for queue in queue_views(server.state)]
