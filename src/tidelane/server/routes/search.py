"""One query over every pool's nodes, GPUs and workloads."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query

from tidelane.formats.query import parse_query
from tidelane.model.states import FINISHED
from tidelane.model.team_views import Hit, Hits
from tidelane.server.auth.roles import Viewer
from tidelane.server.context import Server
from tidelane.server.search import kinds_of, tests_of

router = APIRouter(prefix="/api/v1", tags=["search"])

MAX_FINISHED = 1000
AT_A_TIME = 500


@router.get("/search")
async def search(
    server: Server, _: Viewer, q: str = "", limit: Annotated[int, Query(ge=0, le=100_000)] = 1000
) -> Hits:
    """Terms such as `model:H100 state:idle site:lab`, all of which must hold.

    The workloads that ended last are searched too if the query asks for such a state.
    """
    terms = parse_query(q)
    states = [term for term in terms if term.field.lower() in ("state", "status")]
    looks_back = any(not term.negated and term.holds(FINISHED) for term in states)
    finished = server.archive.recent(MAX_FINISHED) if looks_back else []
    hits, total = list[Hit](), 0
    for kind, passes in tests_of(kinds_of(server.state, finished), terms):
        for start in range(0, len(kind.items), AT_A_TIME):
            found = list(filter(passes, kind.items[start : start + AT_A_TIME]))
            hits += map(kind.hit, found[: limit - len(hits)])
            total += len(found)
            await asyncio.sleep(0)  # The scheduler shares this thread.
    return Hits(hits, total)
