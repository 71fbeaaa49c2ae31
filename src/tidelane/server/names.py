"""What a NAME stands for."""

import re

from tidelane.core.queries import ClusterState, newest_named, representative, unmade_job
from tidelane.model.errors import NotFound
from tidelane.model.identity import Identity
from tidelane.model.records import JobArray, Submitted, Workload, template_of
from tidelane.server.context import Context
from tidelane.store.archive import Archive


def resolve(server: Context, caller: Identity, name: str) -> Submitted:
    """One workload, or a whole array."""
    state, archive = server.state, server.archive
    owner, _, bare = name.replace("/", ":").rpartition(":")
    owner = owner or caller.user
    found = by_id(state, archive, name) or _latest(state, archive, owner, bare)
    stem, _, index = bare.rpartition(".")
    if not found and isinstance(array := _latest(state, archive, owner, stem), JobArray):
        found = by_id(state, archive, f"{array.id}.{index}")
    if not found:
        others = [user for user, named in state.by_name.groups if named in (bare, stem)]
        others = [user for user in others if user != owner]
        hint = f'Did you mean "{others[0]}/{bare}"?' if others else 'See "tidelane ps -a".'
        raise NotFound(f'there is no workload "{name.replace(":", "/")}". {hint}')
    return found


def resolve_one(server: Context, caller: Identity, name: str) -> Workload:
    """One workload, or the job that speaks for an array."""
    return representative(server.state, resolve(server, caller, name))


def by_id(state: ClusterState, archive: Archive, id_: str) -> Submitted | None:
    return state.submitted(id_) or unmade_job(state, id_) or archive.by_id(id_)


def _latest(state: ClusterState, archive: Archive, owner: str, name: str) -> Submitted | None:
    finished_id = archive.latest_id(owner, name)
    finished = by_id(state, archive, finished_id) if finished_id else None
    named = filter(None, (newest_named(state, owner, name), finished))
    return max(named, key=lambda s: submission_order(template_of(s)), default=None)


def submission_order(workload: Workload) -> tuple[int, int]:
    return workload.submitted_ns, workload.number


def natural_order(name: str) -> str:
    """A key by which node-9 comes before node-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)
