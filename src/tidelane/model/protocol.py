"""Messages between the server and its agents and gateways, as MessagePack over a WebSocket.

Readers skip fields and messages that they do not know, so either end can be upgraded first.
"""

from enum import StrEnum
from typing import Any

from msgspec import Struct, ValidationError
from msgspec.msgpack import Decoder

from tidelane.model.data_orders import CopyOrder, CopyStatus, DataMount
from tidelane.model.hardware import Hardware
from tidelane.model.reports import Contact, Demand, DeviceLoad, Load, Status
from tidelane.model.states import Goal
from tidelane.model.units import MINUTE, NEVER

AGENT_PATH = "/api/v1/links/agent"
GATEWAY_PATH = "/api/v1/links/gateway"
HEARTBEAT_S = 1.0
LOG_TAIL_BYTES = 256 << 20
"""How much of the end of a log is kept, on its node and on the server."""

REQUEST_TIMEOUT_NS = 10 * MINUTE
"""For a server or a gateway that is too old to name one."""
STANDBY_HEADER = "Tidelane-Leader"
"""Marks a standby's answer, to a request that had no effect: the leader's URL, or "none"."""
CLUSTER_HEADER = "Tidelane-Cluster"
"""Sent when a link is opened: the fingerprint of the sender's cluster, or empty if it has none."""
PROXY_KEY_HEADER = "Tidelane-Proxy-Key"
ALLOCATION_HEADER = "Tidelane-Allocation"
TIMEOUT_HEADER = "Tidelane-Request-Timeout-Ns"
DECLINED_HEADER = "Tidelane-Declined"
"""Marks a node's answer to a request that no replica saw, so that another may take it."""
NODE_ERROR_HEADER = "Tidelane-Node-Error"
"""Marks an error as the node's and not the replica's, and holds its message."""
PROBE_HEADER = "Tidelane-Probe"
"""Marks a health check or a scrape, for which a node pauses no job."""
PASSED_ON_HEADER = "Tidelane-Passed-On"
"""Marks a request that a sleeping pod has sent to a peer, which does not pass it on again."""


class Message(Struct, frozen=True, omit_defaults=True, tag=True):
    pass


class Serving(Struct, frozen=True, omit_defaults=True):
    health: str | None
    drain_ns: int
    port: int = 0
    """Set for a user's pod, whose callers come to this port and not through a gateway."""


class LaunchSpec(Struct, frozen=True, omit_defaults=True):
    """The fields of a workload's spec that a node needs, named and written as in a spec file."""

    image: str | None = None
    volumes: tuple[str, ...] = ()
    shared_memory: str | None = None
    snapshot: str | None = None
    upload: bool = False
    outputs: tuple[str, ...] = ()
    offload: str = "none"
    nodes: int | str = 1
    """A count, or a range such as `1..4`."""
    port: int | None = None
    labels: dict[str, str] = {}
    slurm: dict[str, Any] | None = None
    checkpoints: str | None = None


class Launch(Struct, frozen=True, omit_defaults=True):
    """How to start an allocation."""

    workload: str
    name: str
    owner: str
    command: tuple[str, ...]
    env: dict[str, str]
    workdir: str | None
    devices: tuple[int, ...]
    grace_ns: int
    gpu_memory_mib: int = 0
    """The most that it may use of each GPU that it shares."""
    cpu_milli: int = 0
    memory_mib: int = 0
    yields: bool = False
    """The core's grant in advance: pause this for any replica on its devices."""
    serving: Serving | None = None
    """Set if it takes requests: a replica, or the leader (member 0) of one that spans nodes."""
    spec: LaunchSpec = LaunchSpec()
    checkpoint_name: str = ""
    """Of a job's checkpoint folder: the same at each restart, and that of no other job."""
    leader: Serving | None = None
    """Set for the other members of a replica, its followers: how their leader serves."""
    data: tuple[DataMount, ...] = ()

    @property
    def is_service(self) -> bool:
        return self.serving is not None or self.leader is not None


class Barrier(StrEnum):
    """Keeps the members of a replica in step as they start, sleep, wake and stop."""

    OPEN = "open"
    CLOSED = "closed"
    """Some member is not prepared for its order. See `Status.prepared`."""
    BROKEN = "broken"
    """A member has ended, so the replica can finish no request."""


class Assignment(Struct, frozen=True, omit_defaults=True):
    allocation: str
    goal: Goal
    order: int
    launch: Launch
    started: bool = False
    """It has been seen running, so an agent that finds no trace of it must not start it."""
    cause: str = ""
    barrier: Barrier = Barrier.OPEN
    kill_after_ns: int | None = None
    """With an order to stop: the most time that it gets, whatever its launch allows."""
    notice: bool = False
    """With an order to stop: it is a script that is to get its `--signal` before SIGTERM."""
    hand_over: bool = False
    """It takes its devices over from other work, so its launch waits for no health check."""


class HealthCheck(Struct, frozen=True):
    name: str
    command: tuple[str, ...]
    timeout_ns: int
    every_ns: int


class Orders(Message, frozen=True):
    """Everything that should be on a node."""

    revision: int
    assignments: tuple[Assignment, ...]
    hardware: Hardware | None = None
    """The node as it is scheduled, with declared devices."""
    lease_ns: int = 0
    """If set, the node ends its work when it has not heard from the server for this long."""
    hold_launches: bool = False
    """Nothing new may start yet, since an earlier copy of it may still run on another node."""
    confirms_logs: bool = False
    """The server answers a log's last chunk with `LogStored`. Earlier releases do not."""
    health_checks: tuple[HealthCheck, ...] = ()
    copies: tuple[CopyOrder, ...] | None = None
    """All that its cache is to hold. None from a server that knows nothing of caches."""


class LogsWanted(Message, frozen=True):
    """The server's copy of a log ends here, so send it from there."""

    allocation: str
    offset: int


class LogStored(Message, frozen=True):
    """The server has all that it will keep of a log, so the node may remove its own copy."""

    allocation: str


class Welcome(Message, frozen=True):
    """A leader's first message to whoever sent `CLUSTER_HEADER`."""

    cluster: str


class Rejected(Message, frozen=True):
    reason: str
    wrong_cluster: bool = False


class Ping(Message, frozen=True):
    sent_ns: int
    """By the sender's own clock."""


class Pong(Message, frozen=True):
    """The leader has heard the ping that was sent at this time."""

    sent_ns: int
    servers: tuple[str, ...] = ()
    """The URLs at which another leader may appear."""


class Elsewhere(Message, frozen=True):
    """A standby's only answer: where the leader was last seen."""

    url: str


class Hello(Message, frozen=True):
    node: str
    hardware: Hardware
    contact: Contact
    pool: str = ""
    expires_ns: int = NEVER
    work_of_unknown_cluster: bool = False
    """It runs work from a release that kept no note of its cluster."""
    moves_data: bool = False
    """It can fetch data sets and carry checkpoints."""


class Report(Message, frozen=True):
    statuses: tuple[Status, ...]


class CopiesReport(Message, frozen=True):
    statuses: tuple[CopyStatus, ...]


class Heartbeat(Message, frozen=True):
    loads: tuple[Load, ...] = ()
    devices: tuple[DeviceLoad, ...] = ()
    health_failure: str | None = None
    """Why the node fails the site's checks; empty if it passes, and None until they have run."""


class Calls(Struct, frozen=True, omit_defaults=True):
    """What came to a user's pod by its own port."""

    allocation: str
    peak: int = 0
    """The most requests that it had at once, since the last message."""
    needed: bool = False
    """It has callers that no peer can take."""


class Intercepted(Message, frozen=True):
    calls: tuple[Calls, ...]


class Peers(Message, frozen=True):
    """The answer to `Intercepted`: for each allocation, the URLs of awake pods that are alike."""

    urls: dict[str, tuple[str, ...]]


class LogChunk(Message, frozen=True):
    allocation: str
    offset: int
    data: bytes
    after_gap: bool = False
    """The node no longer has what came before it."""
    last: bool = False
    """The log ends here. It is sent again until `LogStored` answers it."""


class Endpoint(Struct, frozen=True):
    allocation: str
    url: str
    key: str
    revision: int = 0
    shared: bool = True
    """A job is on its GPUs, and is paused while it has a request."""


class Route(Struct, frozen=True, omit_defaults=True):
    service: str
    prefix: str
    """`/owner/name`."""
    endpoints: tuple[Endpoint, ...]
    """In the order in which to fill them."""
    concurrency: int
    queue_timeout_ns: int
    auth: bool = True
    only_for: tuple[str, ...] | None = None
    """The users who may call it, beside admins; None for every user."""
    weights: dict[int, int] = {}
    """Each revision's share of the requests. Empty if they are not split by revision."""
    ttft_ns: int = 0
    """The objective for the time to first token, or 0."""
    gateways: int = 1
    """How many gateway processes have had requests for it of late."""
    unreachable: tuple[str, ...] = ()
    """Its allocations on nodes that are not responding."""
    models: dict[str, str] = {}
    """The names that it has at `/v1`, each with the name by which its replicas know that model."""
    health: str | None = None
    request_timeout_ns: int = REQUEST_TIMEOUT_NS


class Pass(Struct, frozen=True, omit_defaults=True):
    user: str
    admin: bool = False
    expires_ns: int = NEVER


class ApiKey(Struct, frozen=True, omit_defaults=True):
    """Opens some services to a caller who is not a user."""

    owner: str
    name: str
    services: tuple[str, ...]
    """Each as `owner/name`."""
    rpm: int | None = None
    tpm: int | None = None
    created_ns: int = 0
    expires_ns: int = NEVER


class Routes(Message, frozen=True):
    """All that a gateway needs to go on without the server."""

    routes: tuple[Route, ...]
    passes: dict[str, Pass]
    """By the digest of their token."""
    keys: dict[str, ApiKey] = {}
    """By the digest of their text."""


class GatewayHello(Message, frozen=True):
    url: str


class Traffic(Message, frozen=True):
    demands: tuple[Demand, ...]


class Spending(Struct, array_like=True):
    requests: float = 0
    tokens: float = 0


class Spent(Message, frozen=True):
    """What keys have used of their limits. The server passes it on to every other gateway."""

    by_digest: dict[str, Spending]
    total: bool = False
    """It is all that still counts against them, and not what was added since the last message."""


class UsageRow(Struct, array_like=True):
    period_ns: int
    """When its quarter of an hour began."""
    user: str
    """Who called, or whose key it was."""
    key: str
    service: str
    model: str
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    estimated_requests: int = 0


class Usage(Message, frozen=True):
    """Tokens that a gateway has counted. It is sent again until `UsageStored` answers it."""

    source: str
    sequence: int
    rows: tuple[UsageRow, ...]


class UsageStored(Message, frozen=True):
    sequence: int


def decode_known(decoder: Decoder[Any], data: bytes) -> Message | None:
    """None for a kind of message that a later version has added."""
    try:
        message: Message = decoder.decode(data)
    except ValidationError as error:
        if not str(error).endswith("`$.type`"):
            raise
        return None
    return message


ToAgent = Orders | LogsWanted | LogStored | Peers | Rejected
FromAgent = Hello | Report | CopiesReport | Heartbeat | Intercepted | LogChunk
ToGateway = Routes | Spent | UsageStored | Rejected
FromGateway = GatewayHello | Spent | Usage | Traffic
