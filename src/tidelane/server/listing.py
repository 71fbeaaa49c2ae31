"""The list of all workloads, written out a slice at a time so that other calls go on meanwhile."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from heapq import merge
from itertools import islice
from operator import attrgetter

from pydantic import TypeAdapter

from tidelane.core.queries import ClusterState
from tidelane.model.records import JobArray, Workload
from tidelane.model.views import WorkloadView
from tidelane.server.context import Context
from tidelane.server.names import by_id, submission_order
from tidelane.server.views import workload_view

VIEWS_PER_SLICE = 100

_views = TypeAdapter(list[WorkloadView])


async def listing(server: Context, max_finished: int) -> AsyncIterator[bytes]:
    """A JSON array of all that had not ended when it began, and the last that had. Oldest first."""
    state = server.state
    live = unfinished(state)
    finished = (
        await asyncio.to_thread(_finished, server, max_finished, state.now) if max_finished else []
    )
    ordered = merge(finished, live, key=submission_order)
    separator = b""
    yield b"["
    while some := list(islice(ordered, VIEWS_PER_SLICE)):
        views = [workload_view(server, _as_of_now(server, workload)) for workload in some]
        yield separator + _views.dump_json(views)[1:-1]
        separator = b","
        await asyncio.sleep(0)
    yield b"]"


def unfinished(state: ClusterState) -> Iterator[Workload]:
    """As of this call, oldest first, with the jobs that arrays have yet to make."""
    made = state.workloads.copy()
    live = sorted((w for w in made.values() if w.finished_ns is None), key=attrgetter("number"))
    unmade = [_unmade(array, made) for array in state.arrays.values() if array.made < array.size]
    return merge(live, *unmade, key=submission_order)


def _finished(server: Context, limit: int, by_ns: int) -> list[Workload]:
    return sorted(server.archive.recent(limit, by_ns), key=submission_order)


def _unmade(array: JobArray, made: dict[str, Workload]) -> Iterator[Workload]:
    jobs = map(array.job_at, range(array.made, array.size))
    return (job for job in jobs if job.id not in made)


def _as_of_now(server: Context, workload: Workload) -> Workload:
    if workload.finished_ns is not None:
        return workload
    current = by_id(server.state, server.archive, workload.id)
    assert isinstance(current, Workload)
    return current
