"""Every line of every timeline in the server's log, at the level `debug`."""

import logging

from tidelane.model.changes import Decision
from tidelane.model.events import Event
from tidelane.model.units import SECOND

log = logging.getLogger("tidelane.events")


def log_timeline(_: list[Event], decision: Decision) -> None:
    for event in decision.timeline:
        fields = {
            "event": event.event,
            "workload": event.name,
            "workload_id": event.workload,
            "gpus": event.gpus,
            "reason": event.reason,
            "took_seconds": event.took_ns / SECOND,
            "lost_gpu_seconds": event.lost_gpu_ns / SECOND,
        }
        log.debug("%s %s", event.name, event.event, extra=fields)
