"""What the core is told."""

from msgspec import Struct

from tidelane.model.hardware import Hardware
from tidelane.model.records import AdmissionHold, Submitted
from tidelane.model.reports import Contact, Demand, DeviceLoad, Load, Status
from tidelane.model.specs.base import Spec
from tidelane.model.units import NEVER


class Event(Struct, frozen=True, omit_defaults=True, tag=True, tag_field="event"):
    """The core answers each event, and a refused one changes nothing."""


class Submission(Struct, frozen=True, omit_defaults=True):
    spec: Spec
    id: str
    """The id of the workload, should a new one come of it. A known id is a repeated request."""
    start_on: str = ""
    number: int = 0
    """That of an ended job whose place in the queue it takes; 0 for the last place."""
    waived: tuple[str, ...] = ()


class Apply(Event, frozen=True):
    """Specs that take effect together or not at all."""

    owner: str
    submissions: tuple[Submission, ...]
    admin: bool = False
    always_new: bool = False
    rerun: bool = False
    replace: bool = False
    dry_run: bool = False
    prune: bool = False
    history: tuple[Submitted, ...] = ()
    """Finished workloads that these specs may refer to, which the core no longer holds."""
    edited_from: Spec | None = None
    """For a job that runs again, its first spec. Applying that does not start it a third time."""
    groups: tuple[str, ...] = ()


class Undeclare(Event, frozen=True):
    type: str
    name: str


class Cancel(Event, frozen=True):
    workload: str
    """The id of a workload, or of a whole array."""
    reason: str = "cancelled"
    force: bool = False
    """Kill it without grace, even if it is stopping already."""


class CancelMany(Event, frozen=True):
    workloads: tuple[str, ...]
    reason: str
    force: bool = False


class SetHeld(Event, frozen=True):
    workload: str
    held: bool


class SetOnHold(Event, frozen=True):
    workload: str
    on_hold: bool
    user: str
    admin: bool = False


class Edit(Event, frozen=True):
    """Another spec for a job or an array, which stays the same job."""

    workload: str
    was: Spec
    """The spec that the edit was made to."""
    spec: Spec
    admin: bool = False
    moves_begin: bool = False
    waived: tuple[str, ...] = ()


class RunReviewed(Event, frozen=True):
    """The next run of a schedule has been held against the grants and policies of the day."""

    workload: str
    refusal: str = ""


class TokensRevoked(Event, frozen=True):
    """The jobs that a user has now may no longer act in their name."""

    user: str


class UndoRollout(Event, frozen=True):
    workload: str
    version: int
    reason: str
    admin: bool = False


class WarningDelivered(Event, frozen=True):
    """An idle job's warning has reached its node, or cannot. Only now may the job be ended."""

    workload: str


class NotificationDone(Event, frozen=True):
    notification: str
    failure: str = ""
    """Why it was given up, if it was."""


class SetAdmissionHolds(Event, frozen=True):
    """Every hold that is in force from now on."""

    holds: tuple[AdmissionHold, ...]


class SetRestoring(Event, frozen=True):
    """Whether nodes may still run work of which the restored database knows nothing."""

    restoring: bool


class NodeJoined(Event, frozen=True):
    """An agent connected, or its hardware changed."""

    node: str
    hardware: Hardware
    contact: Contact = Contact()
    pool: str = ""
    expires_ns: int = NEVER


class NodeSilent(Event, frozen=True):
    node: str


class NodeGone(Event, frozen=True):
    """It is certain that nothing runs on the node any more."""

    node: str
    reason: str


class NodeChecked(Event, frozen=True):
    """What the site's health checks say of a node."""

    node: str
    failure: str = ""


class Drain(Event, frozen=True):
    node: str
    reason: str = ""
    force: bool = False
    """Take a node that is not responding for dead."""
    within_ns: int = 0
    """How long its work may go on. With 0 it is told to stop at once."""


class Undrain(Event, frozen=True):
    node: str


class Observed(Event, frozen=True):
    node: str
    statuses: tuple[Status, ...]


class Measured(Event, frozen=True):
    node: str
    loads: tuple[Load, ...] = ()
    devices: tuple[DeviceLoad, ...] = ()


class DemandSeen(Event, frozen=True):
    source: str
    """Demand from different sources adds up; a source's report replaces its last."""
    demands: tuple[Demand, ...]
