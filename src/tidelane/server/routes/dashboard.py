"""The dashboard's files, and the answers that only its pages need. None of this is public API."""

from collections.abc import Iterable
from functools import cache
from itertools import chain, islice
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Response

from tidelane.core.queries import explain, pool_views, queues_below
from tidelane.model.errors import NotFound
from tidelane.model.identity import Role
from tidelane.model.records import Workload
from tidelane.model.states import WorkloadState
from tidelane.server.auth.roles import Viewer, owns
from tidelane.server.context import Context, Server
from tidelane.server.monitoring.workload_index import words_of
from tidelane.server.names import resolve_one
from tidelane.server.views import node_view, timeline_of, workload_view
from tidelane.web import STATIC

router = APIRouter(include_in_schema=False)

PAGE = 50
Shown = Literal["active", "running", "waiting", "yielded", "lost", "ended"]
_STATES: dict[Shown, tuple[WorkloadState, ...]] = {
    "running": (WorkloadState.STARTING, WorkloadState.RUNNING, WorkloadState.STOPPING),
    "waiting": (WorkloadState.PENDING,),
    "yielded": (WorkloadState.PAUSED, WorkloadState.OFFLOADED),
    "lost": (WorkloadState.LOST,),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}


@cache
def _files() -> dict[str, tuple[bytes, str]]:
    """Kept in memory: reading a file would take three turns of a busy loop, and a thread."""
    files = (file for file in STATIC.iterdir() if file.suffix in _TYPES)
    return {file.name: (file.read_bytes(), _TYPES[file.suffix]) for file in files}


@router.get("/")
async def front_door() -> Response:
    """It names every module, so that the browser need not find them import by import."""
    modules = (name for name in _files() if name.endswith(".js"))
    links = "".join(f'<link rel="modulepreload" href="assets/{name}" />' for name in modules)
    page = _files()["index.html"][0].replace(b"<!-- modules -->", links.encode())
    return Response(page, headers=_HEADERS, media_type="text/html")


@router.get("/assets/{name}")
async def asset(name: str) -> Response:
    if name not in _files():
        raise NotFound(f'the dashboard has no file "{name}".')
    content, media_type = _files()[name]
    return Response(content, headers=_HEADERS, media_type=media_type)


@router.get("/dashboard/map")
async def fleet_map(server: Server, _: Viewer) -> Response:
    monitor = server.monitor
    body = monitor.answer(
        "map", lambda: {"nodes": monitor.sample.map, "pools": pool_views(server.state)}
    )
    return Response(body, media_type="application/json")


@router.get("/dashboard/nodes/{node}")
async def one_node(server: Server, _: Viewer, node: str) -> Response:
    state = server.state
    if node not in state.node_infos:
        raise NotFound(f'there is no node "{node}". It may have left the fleet.')
    here = dict.fromkeys(a.workload for a in state.node_infos[node].allocations.values())
    workloads = [workload_view(server, state.workloads[id_]) for id_ in here]
    closed_by = state.nodes[node].closed_by
    return _json({"node": node_view(state, node), "workloads": workloads, "closed_by": closed_by})


@router.get("/dashboard/workloads")
async def page_of_workloads(
    server: Server,
    _: Viewer,
    show: Shown = "active",
    text: Annotated[str, Query(max_length=200)] = "",
    queue: Annotated[str, Query(max_length=200)] = "",
    type: Literal["", "job", "service"] = "",
    page: Annotated[int, Query(ge=0, le=10**6)] = 0,
) -> Response:
    asked = show, text, queue, type, page
    body = server.monitor.answer(asked, lambda: _page(server, *asked))
    return Response(body, media_type="application/json")


@router.get("/dashboard/workloads/{name:path}")
async def one_workload(server: Server, caller: Viewer, name: str) -> Response:
    workload = resolve_one(server, caller, name)
    own = owns(caller, workload)
    return _json(
        {
            "workload": workload_view(server, workload),
            "spec": workload.spec.written() if own else None,
            "events": timeline_of(server, workload, PAGE),
            "why": explain(server.state, workload),
            "held": workload.held,
            "may_act": own and caller.role is not Role.VIEWER,
        }
    )


def _page(server: Context, show: Shown, text: str, queue: str, type_: str, page: int) -> object:
    state, workload_index, needle = (
        server.state,
        server.monitor.workload_index,
        text.strip().lower(),
    )
    found: Iterable[Workload]
    if show == "ended":
        found = (w for w in reversed(workload_index.ended) if needle in words_of(w))
    else:
        if show == "active":
            services = [
                (id_, workload_index.entries[id_])
                for id_ in state.services
                if id_ in workload_index.entries
            ]
            jobs = (
                item
                for item in reversed(workload_index.entries.items())
                if item[0] not in state.services
            )
            entries = chain(services, jobs)
        else:
            entries = chain(
                *(reversed(workload_index.by_state[each].items()) for each in _STATES[show])
            )
        found = (w for id_, e in entries if needle in e.words and (w := state.workloads.get(id_)))
    if queue:
        below = queues_below(state, queue)
        found = (workload for workload in found if workload.spec.queue in below)
    if type_:
        found = (workload for workload in found if workload.spec.type == type_)
    rows = list(islice(found, page * PAGE, (page + 1) * PAGE + 1))
    counts = {
        name: sum(len(workload_index.by_state[s]) for s in states)
        for name, states in _STATES.items()
    }
    return {
        "rows": [workload_view(server, workload) for workload in rows[:PAGE]],
        "more": len(rows) > PAGE,
        "counts": {"active": len(workload_index.entries), **counts},
    }


def _json(body: object) -> Response:
    return Response(msgspec.json.encode(body), media_type="application/json")
