"""Data sets and where their copies are."""

from fastapi import APIRouter

from tidelane.core.queries import dataset_views
from tidelane.model.data_views import DatasetView
from tidelane.server.auth.roles import Viewer
from tidelane.server.context import Server

router = APIRouter(prefix="/api/v1/datasets", tags=["datasets"])


@router.get("")
async def datasets(server: Server, _: Viewer) -> list[DatasetView]:
    return dataset_views(server.state)
