"""One query over every pool's nodes, GPUs and workloads."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Query

from tidelane.formats.query import QueryTerm, parse_query
from tidelane.model.states import FINISHED
from tidelane.model.team_views import Hit, Hits
from tidelane.server.auth.roles import Viewer
from tidelane.server.context import Server
from tidelane.server.search import SearchKind, kinds_of, tests_of

router = APIRouter(prefix="/api/v1", tags=["search"])

AT_A_TIME = 500


@router.get("/search")
async def search(
    server: Server, _: Viewer, q: str = "", limit: Annotated[int, Query(ge=0, le=100_000)] = 1000
) -> Hits:
    """Terms such as `model:H100 state:idle site:lab`, all of which must hold.

    The workloads that ended last are searched too if the query asks for such a state, or if a
    bare word finds nothing else.
    """
    terms = parse_query(q)
    wanted = [term for term in terms if not term.negated]
    words = [term.text.lower() for term in wanted if not term.field]
    states = [term for term in wanted if term.field.lower() in ("state", "status")]
    ended = list(reversed(server.monitor.workload_index.ended))
    if any(term.holds(FINISHED) for term in states) or not FINISHED.isdisjoint(words):
        return await _find(kinds_of(server.state, ended), terms, limit)
    found = await _find(kinds_of(server.state, []), terms, limit)
    if words and not found.total:
        return await _find(kinds_of(server.state, ended), terms, limit)
    return found


async def _find(kinds: list[SearchKind[Any]], terms: list[QueryTerm], limit: int) -> Hits:
    hits, total = list[Hit](), 0
    for kind, passes in tests_of(kinds, terms):
        for start in range(0, len(kind.items), AT_A_TIME):
            found = list(filter(passes, kind.items[start : start + AT_A_TIME]))
            hits += map(kind.hit, found[: limit - len(hits)])
            total += len(found)
            await asyncio.sleep(0)  # The scheduler shares this thread.
    return Hits(hits, total)
