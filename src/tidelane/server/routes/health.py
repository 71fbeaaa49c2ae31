"""Probes for load balancers and Kubernetes, and the scrape for Prometheus.

A standby answers the probes by itself, so these are the leader's answers.
"""

from fastapi import APIRouter, Response

from tidelane.model.errors import Unavailable
from tidelane.server.auth.roles import Viewer
from tidelane.server.context import Server

router = APIRouter(tags=["health"])


@router.get("/healthz")
async def health() -> dict[str, str]:
    """The process is alive and its loop turns. It needs no token."""
    return {"status": "ok"}


@router.get("/readyz")
async def readiness(server: Server) -> dict[str, str]:
    """This server leads, and its last commit worked. It needs no token."""
    if server.cluster.failure:
        raise Unavailable("this server's last commit failed. Its log has the cause.")
    return {"status": "ready"}


@router.get("/metrics", response_class=Response)
async def metrics(server: Server, _: Viewer) -> Response:
    """Prometheus's text format."""
    return Response(
        server.metrics.exposition(), media_type="text/plain; version=0.0.4; charset=utf-8"
    )
