"""The messages that jobs have asked for. Each is stored with its cause, so none is lost."""

from collections import Counter
from collections.abc import Iterator

from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.changes import EventReason, TimelineEvent
from tidelane.model.records import JobArray, Notification, Workload
from tidelane.model.specs.notify import Notify

MAX_WAITING_PER_OWNER = 1000
_ENDINGS = (EventReason.FINISHED, EventReason.FAILED)
_NOTABLE = frozenset({*_ENDINGS, EventReason.STARTED, EventReason.EVICTED})


def queue_notifications(state: ClusterState) -> None:
    """For what this step has put on the timelines."""
    notable = (news for news in state.timeline if news.event in _NOTABLE)
    new = {each.id: each for news in notable for each in _notifications(state, news)}
    waiting = (
        Counter(each.owner for each in state.table(Notification).values()) if new else Counter()
    )
    for notification in new.values():
        waiting[notification.owner] += 1
        if waiting[notification.owner] <= MAX_WAITING_PER_OWNER:
            state.put(notification)
        else:
            cause = f"its owner has {MAX_WAITING_PER_OWNER} others waiting"
            record_undelivered(state, notification, cause)


def record_undelivered(state: ClusterState, notification: Notification, cause: str) -> None:
    channel = "e-mail" if notification.recipient else "webhook"
    reason = f'the {channel} for "{notification.event}" was not sent: {cause}'
    job, name = notification.workload, notification.name
    state.timeline.append(TimelineEvent(state.now, EventReason.UNDELIVERED, job, name, {}, reason))


def _notifications(state: ClusterState, news: TimelineEvent) -> Iterator[Notification]:
    job = state.workloads.get(news.workload)
    if job is None or job.is_service or not (notify := job.job.notify):
        return
    has_ended, reason = news.event in _ENDINGS and job.finished_ns is not None, news.reason
    array = None if notify.each_job else state.arrays.get(job.array)
    if array:
        if not (has_ended and array.finished_ns and array.result):
            return
        job = array.result
        reason = ", ".join(f"{count} {outcome}" for outcome, count in array.outcomes.items())
    if news.event in _ENDINGS and not has_ended:
        return
    if (event := str(job.outcome if has_ended else news.event)) in notify.when:
        yield from _for_each_channel(state.now, job, array, notify, event, reason)


def _for_each_channel(
    now_ns: int, job: Workload, array: JobArray | None, notify: Notify, event: str, reason: str
) -> Iterator[Notification]:
    subject, slurm = array.template if array else job, job.job.slurm
    to_webhook = [""] if notify.webhook or notify.webhook_secret else []
    for place, recipient in enumerate((*to_webhook, *notify.recipients(job.owner))):
        yield Notification(
            id=f"{subject.id}-{subject.attempt}-{event}-{place}",
            event=event,
            time_ns=now_ns,
            job=subject.id,
            workload=job.id,
            name=subject.name,
            slurm_name=((slurm and slurm.job_name) or "")[:200],
            owner=job.owner,
            queue=job.spec.queue,
            reason=reason,
            exit_code=job.exit_code,
            recipient=recipient,
            webhook="" if recipient else notify.webhook or "",
            webhook_secret="" if recipient else notify.webhook_secret or "",
        )
