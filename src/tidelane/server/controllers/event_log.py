"""Every line of every timeline in the server's log, at the level `debug`."""

import logging

from tidelane.model.changes import Decision
from tidelane.model.events import Event
from tidelane.model.units import SECOND

log = logging.getLogger("tidelane.events")


def log_timeline(_: list[Event], decision: Decision) -> None:
    for notice in decision.timeline:
        fields = {
            "event": notice.event,
            "workload": notice.name,
            "workload_id": notice.workload,
            "gpus": notice.gpus,
            "reason": notice.reason,
            "took_seconds": notice.took_ns / SECOND,
            "lost_gpu_seconds": notice.lost_gpu_ns / SECOND,
        }
        log.debug("%s %s", notice.name, notice.event, extra=fields)
