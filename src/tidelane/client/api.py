"""The Python client."""

import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self
from urllib.parse import quote

import msgspec

from tidelane.client.transport import Transport
from tidelane.host.home import Clusters, find_access
from tidelane.model.drains import DrainPlan
from tidelane.model.errors import NotFound, Unavailable
from tidelane.model.log_pieces import LogPiece, LogReader
from tidelane.model.views import Applied, Explanation, NodeView, WorkloadDetail, WorkloadView

_LONG_POLL_S = 20.0
_OUTAGE_S = 30.0


class Client:
    """A server, as the caller's token may use it.

    Without arguments it finds the server as commands do. A `name` is an id, the caller's newest
    workload of that name, or `owner/name`. Specs are dictionaries with the fields of a spec file.
    """

    def __init__(
        self, url: str | None = None, token: str | None = None, *, timeout: float = 60
    ) -> None:
        # Read once, or a later "tidelane use" would take this program to another cluster.
        self._given, self._timeout_s = (url, token, Clusters.load()), timeout
        self._http = Transport(find_access(*self._given), timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def apply(
        self,
        specs: Sequence[Mapping[str, Any]],
        *,
        dry_run: bool = False,
        rerun: bool = False,
        replace: bool = False,
    ) -> list[Applied]:
        """Make the cluster match these specs: all of them, or none and `Refused`."""
        body = {"specs": specs, "dry_run": dry_run, "rerun": rerun, "replace": replace}
        return self._http.call("POST", "/apply", list[Applied], body=body)

    def submit(self, job: Mapping[str, Any], *, idempotency_key: str | None = None) -> WorkloadView:
        """Make a new job. Repeating a call with the same key gives the same job."""
        headers = {"Idempotency-Key": quote(idempotency_key or secrets.token_hex(16))}
        body = {"type": "job", **job}
        return self._http.call("POST", "/jobs", WorkloadView, body=body, headers=headers)

    def specs(self, type: str | None = None, name: str | None = None) -> list[dict[str, Any]]:
        """Applied specs, in the form that `apply` takes."""
        query = {"type": type, "name": name}
        return self._http.call("GET", "/specs", list[dict[str, Any]], query=query)

    def delete(self, type: str, name: str) -> list[Applied]:
        return self._http.call("DELETE", f"/specs/{_path(type)}/{_path(name)}", list[Applied])

    def workloads(self, *, finished: bool = False, limit: int = 10_000) -> list[WorkloadView]:
        """What has not ended and, with `finished`, the last `limit` that have."""
        query = {"finished": finished, "limit": limit}
        return self._http.call("GET", "/workloads", list[WorkloadView], query=query)

    def describe(self, name: str) -> WorkloadDetail:
        return self._http.call("GET", _workload(name), WorkloadDetail)

    def why(self, name: str) -> Explanation:
        return self._http.call("GET", f"{_workload(name)}/why", Explanation)

    def cancel(self, name: str, *, force: bool = False) -> WorkloadView:
        """With `force` it is killed without its grace, even if it is stopping already."""
        query = {"force": force or None}
        return self._http.call("POST", f"{_workload(name)}/cancel", WorkloadView, query=query)

    def pause(self, name: str) -> WorkloadView:
        return self._http.call("POST", f"{_workload(name)}/pause", WorkloadView)

    def resume(self, name: str) -> WorkloadView:
        return self._http.call("POST", f"{_workload(name)}/resume", WorkloadView)

    def hold(self, name: str) -> WorkloadView:
        """Keep a job from starting until it is released. If it runs, it goes on."""
        return self._http.call("POST", f"{_workload(name)}/hold", WorkloadView)

    def release(self, name: str) -> WorkloadView:
        return self._http.call("POST", f"{_workload(name)}/release", WorkloadView)

    def edit(self, name: str, **fields: Any) -> WorkloadView:
        """Give `priority`, `queue`, `max_duration`, `begin` or `retries` anew. None removes one."""
        return self._http.call("POST", f"{_workload(name)}/edit", WorkloadView, body=fields)

    def rerun(self, name: str, *, whole: bool = False) -> WorkloadView:
        """Submit an ended job again. Of an array, only what did not succeed, unless `whole`."""
        query = {"whole": whole or None}
        return self._http.call("POST", f"{_workload(name)}/rerun", WorkloadView, query=query)

    def cancel_jobs(self, **filters: Any) -> list[WorkloadView]:
        """Cancel your jobs that match `name` (a pattern), `queue`, `state` and `labels`.

        It also takes `force`, `dry_run` and, from an admin, `owner`.
        """
        return self._http.call("POST", "/jobs/cancel", list[WorkloadView], body=filters)

    def wait(self, name: str, *, timeout: float | None = None) -> WorkloadView:
        """Block until it has ended, through a restart of the server. Raises `TimeoutError`."""
        started = heard = time.monotonic()
        while True:
            left = _LONG_POLL_S if timeout is None else started + timeout - time.monotonic()
            query = {"timeout": max(min(left, _LONG_POLL_S, self._timeout_s / 2), 0)}
            try:
                view = self._http.call("GET", f"{_workload(name)}/wait", WorkloadView, query=query)
            except Unavailable:
                if left <= 0 or not self._bears_outage(heard):
                    raise
                continue
            name, heard = view.array or view.id, time.monotonic()
            if view.finished:
                return view
            if left <= 0:
                raise TimeoutError(f"{view.name} is still {view.state} after {timeout:g}s.")

    def logs(self, name: str, *, follow: bool = False, rank: int | None = None) -> Iterator[bytes]:
        """Its output so far or, with `follow`, until it ends. `rank` picks a member or replica."""
        reader, heard = LogReader(), time.monotonic()
        while True:
            query = {"follow": follow, "rank": rank, "after": reader.positions()}
            began = time.monotonic()
            try:
                for line in _lines(self._http.stream(f"{_workload(name)}/logs/pieces", query)):
                    if news := reader.news(msgspec.json.decode(line, type=LogPiece)):
                        yield news
            except NotFound:  # Either the name is unknown, or an older server has only this route.
                query = {"follow": follow, "rank": rank}
                yield from self._http.stream(f"{_workload(name)}/logs", query)
                return
            except Unavailable:
                heard = time.monotonic() if time.monotonic() - began > 1 else heard
                if not (follow and self._bears_outage(heard)):
                    raise
            else:
                return

    def nodes(self) -> list[NodeView]:
        return self._http.call("GET", "/nodes", list[NodeView])

    def drain(
        self,
        node: str,
        *,
        force: bool = False,
        reason: str | None = None,
        deadline: str | None = None,
    ) -> None:
        """Move work off a node, at once or by a `deadline` such as `2h`.

        With `force`, a node that is not responding is declared dead.
        """
        query = {"force": force, "reason": reason, "deadline": deadline}
        self._http.call("POST", f"/nodes/{_path(node)}/drain", bytes, query=query)

    def plan_drain(self, node: str, *, deadline: str | None = None) -> DrainPlan:
        """What draining a node would do and lose. It changes nothing."""
        query = {"deadline": deadline}
        return self._http.call("GET", f"/nodes/{_path(node)}/drain", DrainPlan, query=query)

    def undrain(self, node: str) -> None:
        self._http.call("POST", f"/nodes/{_path(node)}/undrain", bytes)

    def _bears_outage(self, since_s: float) -> bool:
        time.sleep(0.25)
        # A server that was started with --port 0 comes back at another URL.
        self._http = Transport(find_access(*self._given), self._timeout_s)
        return time.monotonic() - since_s < _OUTAGE_S + _LONG_POLL_S


def _path(part: str) -> str:
    if not part.strip("./"):
        raise NotFound(f'there is nothing called "{part}".')
    return quote(part, safe="", errors="replace")


def _workload(name: str) -> str:
    # A slash cannot be part of a path segment, so the API spells owner/name as owner:name.
    return f"/workloads/{_path(name.replace('/', ':'))}"


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(b"\n")
        yield from whole
