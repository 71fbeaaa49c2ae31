"""Records of an earlier release, as this one would have written them."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from tidelane.model.records import JobArray, Node, Record, Workload
from tidelane.model.states import ClosedBy

_CLOSED_IN_WORDS = {
    "not borrowed from its pool": ClosedBy.NOT_BORROWED,
    "going back to its pool": ClosedBy.RETURNING,
    "held back by its pool": ClosedBy.PROVIDER,
}


def upgraded(
    stored: Iterable[Record], finished_of: Callable[[str], list[Workload]]
) -> list[Record]:
    """`finished_of` gives an array's finished jobs, for one that has no record of its own."""
    records = list(map(_upgraded, stored))
    known = {record.id for record in records if isinstance(record, JobArray)}
    unfinished = (r for r in records if isinstance(r, Workload) and r.finished_ns is None)
    missing = {job.array: job for job in unfinished if job.array and job.array not in known}
    return records + [array_of(job, finished_of(id_)) for id_, job in missing.items()]


def array_of(job: Workload, finished: Iterable[Workload]) -> JobArray:
    """The array of a job that was stored before arrays had records."""
    indexes = job.job.array_indexes()
    template = Workload(
        id=job.array,
        name=job.spec.name,
        owner=job.owner,
        spec=job.spec,
        shape=job.shape,
        number=job.number - indexes.index(job.array_index),
        submitted_ns=job.submitted_ns,
        by_admin=job.by_admin,
        ad_hoc=job.ad_hoc,
    )
    array = JobArray(job.array, template, len(indexes), made=len(indexes), swept=len(indexes))
    for each in sorted(finished, key=lambda each: each.finished_ns or 0):
        array = array.counting(each)
    return array


def _upgraded(record: Record) -> Record:
    if isinstance(record, Node) and record.closed and not record.closed_by:
        known = (by for words, by in _CLOSED_IN_WORDS.items() if record.closed.startswith(words))
        return replace(record, closed_by=next(known, ClosedBy.DRAIN))
    if isinstance(record, Workload) and record.array:
        # A limit on parallel jobs was a chain, in which each job waited for one before it.
        others = tuple(d for d in record.waits_for if not d.workload.startswith(f"{record.array}."))
        if others != record.waits_for:
            return replace(record, waits_for=others, throttled=True)
    return record
