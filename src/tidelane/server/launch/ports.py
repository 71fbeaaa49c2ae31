"""Telling a job with a `port` where to listen, and under which path it is reached."""

import re
import zlib
from urllib.parse import quote

from msgspec.structs import replace

from tidelane.core.queries import ClusterState
from tidelane.model.identity import WHOLE_PATH
from tidelane.model.protocol import Launch
from tidelane.model.records import Allocation
from tidelane.server.links.gateways import prefix_of

# Above the ports that Linux hands out by itself.
_SPARE_PORTS = range(61_000, 65_536)


def with_port(state: ClusterState, allocation: Allocation, launch: Launch) -> Launch:
    if not launch.spec.port:
        return launch
    port = _port_of(state, allocation)
    base = quote(prefix_of(state.workloads[allocation.workload]), "/@+") + WHOLE_PATH
    env = {"PORT": str(port), "TIDELANE_BASE_URL": base, **launch.env}
    return replace(launch, env=env, spec=replace(launch.spec, port=port))


def _port_of(state: ClusterState, allocation: Allocation) -> int | None:
    """Jobs share their node's ports, so one that listens on `$PORT` gives way to a neighbour."""
    job = state.workloads[allocation.workload].job
    if "PORT" in job.env or not re.search(r"\$\{?PORT\b", f"{job.setup} {job.run}"):
        return job.port
    neighbours = (
        state.workloads[other.workload]
        for other in state.node_infos[allocation.node].allocations.values()
        if other.id != allocation.id
    )
    if any(not other.is_service and other.job.port == job.port for other in neighbours):
        return _SPARE_PORTS[zlib.crc32(allocation.id.encode()) % len(_SPARE_PORTS)]
    return job.port
