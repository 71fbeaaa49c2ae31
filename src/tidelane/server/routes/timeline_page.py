"""What the dashboard's timeline of GPUs shows. None of this is public API."""

import asyncio
import time
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Response

from tidelane.core.queries import ClusterState, NodeInfo, gpu_statuses
from tidelane.model.reservations import AdvanceReservation
from tidelane.model.states import LEAVING, ClosedBy, Stage
from tidelane.model.units import DAY, HOUR, MINUTE, NEVER, SECOND
from tidelane.server.auth.roles import Viewer
from tidelane.server.context import Context, Server
from tidelane.server.names import natural_order
from tidelane.server.node_status import node_status
from tidelane.store.gpu_spans import NodeSpans, Span, spans_since

router = APIRouter(include_in_schema=False)

Window = Literal["5m", "1h", "24h", "7d"]
SPANS_NS: dict[Window, int] = {"5m": 5 * MINUTE, "1h": HOUR, "24h": DAY, "7d": 7 * DAY}
NODES_IN_A_PAGE = 8
MAX_SPANS_OF_A_NODE = 500
MAX_RESERVATIONS = 200
_RUNGS = {Stage.PAUSING: "pause", Stage.OFFLOADING: "offload"} | dict.fromkeys(LEAVING, "evict")


@router.get("/dashboard/timeline")
async def timeline(
    server: Server,
    _: Viewer,
    window: Window | None = None,
    text: Annotated[str, Query(max_length=200)] = "",
    page: Annotated[int, Query(ge=0, le=10**6)] = 0,
) -> Response:
    now_ns = time.time_ns()
    fitting = server.monitor.history.fitting_window(now_ns / SECOND)
    window = window or next(each for each in SPANS_NS if each == fitting)
    from_ns = now_ns - SPANS_NS[window]
    found = _nodes(server, text.lower().split(), from_ns)
    names = found[page * NODES_IN_A_PAGE : (page + 1) * NODES_IN_A_PAGE]
    infos = server.state.node_infos
    # Read before the database is, so that a span which ends meanwhile is in one or both.
    rows = {name: _row(server.state, name, infos.get(name)) for name in names}
    open_spans = {n: server.gpu_timeline.open_spans(infos[n], now_ns) for n in names if n in infos}
    booked = sorted(server.state.advance_reservations.live.values(), key=lambda r: r.start_ns)
    reservations = [_reservation(each, names) for each in booked[:MAX_RESERVATIONS]]
    watched = server.monitor.history.within(window, now_ns / SECOND)

    def written() -> bytes:
        stored = spans_since(server.database, names, from_ns, MAX_SPANS_OF_A_NODE)
        nodes = [rows[n] | _history(stored[n], open_spans.get(n, []), now_ns) for n in names]
        return msgspec.json.encode(
            {
                "window": window,
                "from": from_ns / SECOND,
                "now": now_ns / SECOND,
                "watched_since": watched[0].start_s if watched else now_ns / SECOND,
                "nodes": nodes,
                "reservations": reservations,
                "count": len(found),
                "first": page * NODES_IN_A_PAGE,
            }
        )

    return Response(await asyncio.to_thread(written), media_type="application/json")


def _nodes(server: Context, words: list[str], from_ns: int) -> list[str]:
    """Those of the fleet, and then those that have left it within the span."""
    state = server.state
    present = {
        name: info
        for name, info in state.node_infos.items()
        if info.node.hardware.devices and info.node.closed_by is not ClosedBy.NOT_BORROWED
    }
    ends_ns = server.gpu_timeline.last_ends_ns
    gone = [name for name, end_ns in ends_ns.items() if end_ns > from_ns and name not in present]
    names = sorted(present, key=natural_order) + sorted(gone, key=natural_order)
    if not words:
        return names
    if exact := [name for name in names if [name.lower()] == words]:
        return exact
    described = ((name, _words_of(state, name, present.get(name))) for name in names)
    return [name for name, about in described if all(word in about for word in words)]


def _words_of(state: ClusterState, name: str, info: NodeInfo | None) -> str:
    if info is None:
        return name.lower()
    place = (info.labels.get(label, "") for label in ("site", "rack"))
    work = (state.workloads[each.workload].name for each in info.allocations.values())
    model = info.node.hardware.devices[0].model
    booked = (each.id for each in state.advance_reservations.on_node.get(name, ()))
    return " ".join((name, info.node.pool, model, *place, *work, *booked)).lower()


def _row(state: ClusterState, name: str, info: NodeInfo | None) -> dict[str, object]:
    if info is None:
        return {"name": name, "state": "gone", "model": "", "gpus": []}
    devices = info.node.hardware.devices
    return {
        "name": name,
        "state": node_status(info.node).state,
        "model": devices[0].model if devices else "",
        "gpus": [status.activity for status in gpu_statuses(state, info)],
    }


def _reservation(reservation: AdvanceReservation, shown: list[str]) -> dict[str, object]:
    return {
        "name": reservation.id,
        "queue": reservation.spec.queue,
        "reason": reservation.spec.reason,
        "start": reservation.start_ns / SECOND,
        "end": None if reservation.end_ns == NEVER else reservation.end_ns / SECOND,
        "count": len(reservation.nodes),
        "nodes": [name for name in shown if name in reservation.nodes],
    }


def _history(stored: NodeSpans, open_spans: list[Span], now_ns: int) -> dict[str, object]:
    ended = [span for span in stored.spans if span.end_ns <= now_ns]
    return {
        "spans": [_shown(span) for span in sorted(ended + open_spans, key=lambda s: s.start_ns)],
        "cut_at": None if stored.complete else stored.spans[-1].end_ns / SECOND,
    }


def _shown(span: Span) -> dict[str, object]:
    return {
        "start": span.start_ns / SECOND,
        "end": span.end_ns / SECOND,
        "gpus": span.devices,
        "workload": span.workload,
        "name": span.name,
        "replica": span.is_replica,
        "stage": span.stage.name.lower(),
        "cause": span.cause,
        "rung": _RUNGS.get(span.stage) if span.preempted else None,
    }
