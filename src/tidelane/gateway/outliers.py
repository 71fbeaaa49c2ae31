"""Outlier detection: whether a replica should get requests, judged by how it answers them.

An ejected replica gets one trial request at a time, at growing intervals, until it answers one.
"""

from enum import Enum, auto

ERRORS_TO_EJECT = 5
FIRST_TRIAL_S = 2.0
MAX_TRIAL_INTERVAL_S = 30.0
FAILED_TRIALS_TO_REPLACE = 4
ANSWERS_TO_TRUST = 10
"""So many good answers in a row from a peer show that the requests are not at fault."""


class Ejection(Enum):
    STALLED = auto()
    FAILING = auto()


class ReplicaHealth:
    def __init__(self) -> None:
        self.ejection: Ejection | None = None
        self.progress_s = 0.0
        """When it last sent a piece of an answer."""
        self._unanswered = 0
        """Requests that wait for their first byte. A quiet stream is no sign of a stall."""
        self._waiting_since_s = self._waited_s = 0.0
        self._errors = self._successes = self._failed_trials = 0
        self._ejected_s = self._next_trial_s = self._success_s = 0.0
        self._on_trial = self._had_trouble = False
        self._failed_alone = 0
        """The failed trials during which a peer was answering well."""

    @property
    def answers_well(self) -> bool:
        return not self._had_trouble or self._successes >= ANSWERS_TO_TRUST

    def sent(self, now_s: float) -> None:
        if not self._unanswered:
            self._waiting_since_s = now_s
        self._unanswered += 1

    def stopped_waiting(self, now_s: float) -> None:
        """Callers that give up do not reset the clock, or impatient ones would hide a hang."""
        self._unanswered -= 1
        if not self._unanswered:
            self._waited_s += now_s - self._waiting_since_s

    def progressed(self, now_s: float) -> None:
        self.progress_s = self._waiting_since_s = now_s
        self._waited_s = 0.0
        if self.ejection is Ejection.STALLED:
            self.ejection = None

    def succeeded(self, now_s: float) -> None:
        self.ejection, self._errors, self._success_s = None, 0, now_s
        self._successes += 1

    def left_unanswered(self) -> None:
        self._successes, self._had_trouble = 0, True

    def failed(self, now_s: float) -> None:
        self.left_unanswered()
        self._errors += 1
        if self._errors >= ERRORS_TO_EJECT and not self.ejection:
            self._eject(Ejection.FAILING, now_s)

    def check_for_stall(self, now_s: float, stall_s: float) -> None:
        waiting_s = now_s - self._waiting_since_s if self._unanswered else 0
        if not self.ejection and self._waited_s + waiting_s > stall_s:
            self._eject(Ejection.STALLED, now_s)

    def is_due_for_trial(self, now_s: float) -> bool:
        return self.ejection is not None and not self._on_trial and now_s >= self._next_trial_s

    def begin_trial(self) -> None:
        self._on_trial = True

    def end_trial(self, now_s: float, failed: bool, peer_answers_well: bool) -> None:
        self._on_trial = False
        self._failed_trials += failed
        self._failed_alone += failed and peer_answers_well
        doublings = min(self._failed_trials, FAILED_TRIALS_TO_REPLACE)
        self._next_trial_s = now_s + min(FIRST_TRIAL_S * 2**doublings, MAX_TRIAL_INTERVAL_S)

    def is_broken_beside(self, peer: "ReplicaHealth") -> bool:
        """Whether it fails where the peer does not, so that replacing it would help."""
        return (
            self.ejection is not None
            and self._failed_alone >= FAILED_TRIALS_TO_REPLACE
            and peer._successes >= ANSWERS_TO_TRUST
            and peer._success_s > self._ejected_s
        )

    def _eject(self, ejection: Ejection, now_s: float) -> None:
        self.ejection, self._ejected_s = ejection, now_s
        self._failed_trials = self._failed_alone = 0
        self.left_unanswered()
        self._next_trial_s = now_s + FIRST_TRIAL_S
