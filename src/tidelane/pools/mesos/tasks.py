"""The task that makes a node, and its states as those of an instance."""

import shlex

import msgspec

from tidelane.model.fleet import Instance, InstanceState
from tidelane.model.specs.pool_mesos import MesosPoolSpec
from tidelane.model.units import MINUTE, NEVER
from tidelane.pools.mesos.master import Json
from tidelane.pools.mesos.offers import Slot, attributes_of

CONFIG_VARIABLE = "TIDELANE_PILOT"
KILL_GRACE_NS = 2 * MINUTE
"""How long jobs have to save when Mesos kills a task that still has work."""
_MIN_ALONE_NS = 10 * MINUTE
_STATES = {
    "TASK_STAGING": (InstanceState.PENDING, "its task is being staged by Mesos"),
    "TASK_STARTING": (InstanceState.PENDING, "its task is starting"),
    "TASK_RUNNING": (InstanceState.HELD, "its task is running"),
    "TASK_KILLING": (InstanceState.ENDING, "killed in Mesos"),
    "TASK_KILLED": (InstanceState.GONE, "killed in Mesos"),
    "TASK_FINISHED": (InstanceState.GONE, "left by its task"),
    "TASK_FAILED": (InstanceState.GONE, "lost when its task failed"),
    "TASK_ERROR": (InstanceState.GONE, "refused by Mesos"),
    "TASK_DROPPED": (InstanceState.GONE, "dropped by Mesos"),
    "TASK_LOST": (InstanceState.GONE, "lost by Mesos"),
    "TASK_GONE": (InstanceState.GONE, "lost with its Mesos agent"),
    "TASK_GONE_BY_OPERATOR": (InstanceState.GONE, "declared gone by an operator of Mesos"),
}
"""In any other state, such as `TASK_UNREACHABLE`, it may or may not be running."""


class PilotConfig(msgspec.Struct, frozen=True, omit_defaults=True):
    ticket: str
    labels: dict[str, str]
    cpu_milli: int
    memory_mib: int
    gpus: int
    emulate_gpus: str | None
    limit_ns: int
    alone_ns: int


def task_info(spec: MesosPoolSpec, node: str, slot: Slot, ticket: str) -> Json:
    offer, emulated = slot.offers[0], spec.gpu if spec.emulate_gpus else None
    size = f"@{spec.gpu_memory}MiB" if spec.gpu_memory else ""
    config = PilotConfig(
        ticket,
        labels=attributes_of(offer) | {"mesos-agent": offer["hostname"]},
        cpu_milli=spec.cpu or 0,
        memory_mib=spec.memory or 0,
        gpus=spec.gpu.count if spec.gpu else 0,
        emulate_gpus=f"{emulated.written()}{size}" if emulated else None,
        limit_ns=spec.max_duration or NEVER,
        alone_ns=max(spec.idle_timeout, _MIN_ALONE_NS),
    )
    pilot = f"exec {shlex.quote(spec.python)} -P -m tidelane.pools.mesos.pilot"
    # Mesos logs a command, and shows it in its pages. So the ticket is in the environment.
    variable = {"name": CONFIG_VARIABLE, "value": msgspec.json.encode(config).decode()}
    return {
        "name": node,
        "task_id": {"value": node},
        "agent_id": offer["agent_id"],
        "resources": slot.resources,
        "command": {
            "value": f"set -e\n{spec.setup or ''}\n{pilot}\n",
            "environment": {"variables": [variable]},
        },
        "kill_policy": {"grace_period": {"nanoseconds": KILL_GRACE_NS}},
    }


def state_of(status: Json) -> InstanceState:
    return _STATES.get(status["state"], (InstanceState.UNKNOWN,))[0]


def instance_of(status: Json, framework_id: str) -> Instance:
    """Its handle is all that another server needs to find it again."""
    state, note = _STATES.get(status["state"], (InstanceState.UNKNOWN, ""))
    if state is InstanceState.GONE and status.get("message") and not is_reconciled(status):
        note += f" ({status['message'][:200]})"
    handle = f"{framework_id}/{status.get('agent_id', {}).get('value', '')}"
    return Instance(status["task_id"]["value"], state, handle, note)


def is_reconciled(status: Json) -> bool:
    """Whether it is an answer to a question, and not news."""
    return status.get("reason") == "REASON_RECONCILIATION"
