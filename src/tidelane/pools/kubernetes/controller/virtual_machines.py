"""Shutting KubeVirt's virtual machines down, and having them start again.

A machine is scheduled and billed as its virt-launcher pod, but evicting that pod could be refused,
or migrate it. So its instance is deleted, which shuts the guest down. KubeVirt makes the next
instance at once and its pod waits behind the gate, so the machine is never halted in its owner's
name.

Under some run strategies KubeVirt must be asked for that instance. The request is the one that
`virtctl restart` leaves in the machine's status. It is written there directly, because calls to
KubeVirt's own API pass no admission policy and so could not be kept to a pool's namespaces.
"""

from typing import TypeVar

import msgspec

from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.client.api import Api, ApiError
from tidelane.pools.kubernetes.client.objects import ApiStruct, Json, Object, Pod

T = TypeVar("T", bound=Object)

_NAMESPACES = "/apis/kubevirt.io/v1/namespaces"
_ON_REQUEST = ("Manual", "RerunOnFailure")
"""The run strategies under which a machine stays off once its instance is deleted."""


class _MachineSpec(ApiStruct, frozen=True):
    run_strategy: str = ""
    """Empty where the older field `running` is used. Its true is `Always`."""


class _MachineStatus(ApiStruct, frozen=True):
    state_change_requests: tuple[Json, ...] = ()


class _InstanceStatus(ApiStruct, frozen=True):
    phase: str = ""
    node_name: str = ""


class VirtualMachine(Object, frozen=True):
    spec: _MachineSpec = _MachineSpec()
    status: _MachineStatus = _MachineStatus()


class Instance(Object, frozen=True):
    status: _InstanceStatus = _InstanceStatus()

    def runs_in(self, pod: Pod) -> bool:
        """Or waits to. It does not once it has ended, nor at the other end of a migration."""
        ended = self.status.phase in ("Succeeded", "Failed")
        return not ended and self.status.node_name in ("", pod.spec.node_name)


async def shut_down(api: Api, pod: Pod, for_good: bool) -> bool:
    """False if the pod is not a virtual machine's."""
    if not (owner := pod.virtual_machine):
        return False
    namespace = f"{_NAMESPACES}/{pod.metadata.namespace}"
    instance_path = f"{namespace}/virtualmachineinstances/{owner.name}"
    machine_path = f"{namespace}/virtualmachines/{owner.name}"
    instance = await _read(api, instance_path, Instance)
    # Anyone can name an owner, so the instance itself must have asked for a queue.
    if not (
        instance and instance.uid == owner.uid and label_keys.QUEUE in instance.metadata.labels
    ):
        return False
    if not instance.runs_in(pod):
        await api.delete(pod.path, pod.uid)
    elif not instance.terminating:
        machine = await _read(api, machine_path, VirtualMachine)
        if machine and instance.owner("VirtualMachine"):
            await _say_what_follows(api, machine_path, machine, instance, for_good)
        await api.delete(instance_path, instance.uid)
    return True


async def _say_what_follows(
    api: Api, path: str, machine: VirtualMachine, instance: Instance, for_good: bool
) -> None:
    """It fails, and so is decided anew, if anyone has changed the machine since it was read."""
    as_read = {"metadata": {"resourceVersion": machine.metadata.resource_version}}
    strategy, stop = machine.spec.run_strategy, {"action": "Stop", "uid": instance.uid}
    if strategy in _ON_REQUEST:
        stopped_by_owner = machine.status.state_change_requests == (stop,)
        requests = [stop] if for_good or stopped_by_owner else [stop, {"action": "Start"}]
        status = {"stateChangeRequests": requests}
        await api.call("PATCH", f"{path}/status", {**as_read, "status": status})
    elif for_good:
        halted = {"runStrategy": "Halted"} if strategy else {"running": False}
        await api.call("PATCH", path, {**as_read, "spec": halted})


async def _read(api: Api, path: str, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(await api.call("GET", path), type=kind)
    except ApiError as error:
        if error.status != 404:
            raise
        return None
