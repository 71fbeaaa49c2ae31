"""Shutting KubeVirt's virtual machines down, and having them start again.

A machine is scheduled and billed as its virt-launcher pod, but evicting that pod could be refused,
or migrate it. So its instance is deleted, which shuts the guest down. The next instance is made at
once and its pod waits behind the gate, so the machine is never left halted in its owner's name.

KubeVirt makes that instance by itself under some run strategies. A machine with another is set to
`Always` just until then, and an annotation on it keeps what its owner had set.
"""

from contextlib import suppress
from typing import NamedTuple, TypeVar

import msgspec

from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.client.api import Api, ApiError
from tidelane.pools.kubernetes.client.objects import ApiStruct, Json, Object, Pod
from tidelane.pools.kubernetes.client.work_queue import WorkQueue

T = TypeVar("T", bound=Object)

GROUP = "/apis/kubevirt.io/v1"
WORKERS = 8
POLL_S = 0.5
_ON_REQUEST = ("Manual", "RerunOnFailure")
"""The run strategies under which a machine stays off once its instance is deleted."""


class _Spec(ApiStruct, frozen=True):
    run_strategy: str = ""
    """Empty where the older field `running` is used. Its true is `Always`."""


class _Status(ApiStruct, frozen=True):
    state_change_requests: tuple[Json, ...] = ()
    node_name: str = ""


class VirtualMachine(Object, frozen=True):
    spec: _Spec = _Spec()
    status: _Status = _Status()


class Instance(Object, frozen=True):
    status: _Status = _Status()


class _Machines(ApiStruct, frozen=True):
    items: list[Object]


class Restart(ApiStruct, frozen=True):
    instance: str
    """The uid of the one that gives way."""
    run_strategy: str
    """Its owner's."""
    forced: bool = False
    """Whether Tidelane has put `Always` in its place."""


class Name(NamedTuple):
    """A machine and its instance have the same."""

    namespace: str
    name: str

    @property
    def machine(self) -> str:
        return f"{GROUP}/namespaces/{self.namespace}/virtualmachines/{self.name}"

    @property
    def instance(self) -> str:
        return f"{GROUP}/namespaces/{self.namespace}/virtualmachineinstances/{self.name}"


class VirtualMachines:
    def __init__(self, api: Api, pool: str) -> None:
        self._api, self._pool = api, pool
        self._work_queue = WorkQueue(self._reconcile, WORKERS)

    async def run(self) -> None:
        self._work_queue.add(None)
        await self._work_queue.run()

    async def shut_down(self, pod: Pod, for_good: bool) -> bool:
        """False if the pod is not where a machine runs, as the other end of a migration is not."""
        if not (owner := pod.virtual_machine):
            return False
        name = Name(pod.metadata.namespace, owner.name)
        instance = await self._read(name.instance, Instance)
        # Anyone can name an owner, so the instance itself must have asked for a queue.
        if not (
            instance and instance.uid == owner.uid and label_keys.QUEUE in instance.metadata.labels
        ) or instance.status.node_name not in ("", pod.spec.node_name):
            return False
        if instance.terminating:
            return True
        if instance.owner("VirtualMachine") and (
            machine := await self._read(name.machine, VirtualMachine)
        ):
            await self._prepare(name, machine, instance, for_good)
        await self._api.delete(name.instance, instance.uid)
        return True

    async def _prepare(
        self, name: Name, machine: VirtualMachine, instance: Instance, for_good: bool
    ) -> None:
        noted = _noted(machine)
        strategy = _owners_strategy(machine, noted)
        if strategy not in _ON_REQUEST:
            if for_good:
                halted = {"runStrategy": "Halted"} if strategy else {"running": False}
                await self._write(name, machine, None, halted)
        elif for_good or machine.status.state_change_requests:
            await self._write(name, machine, None, {"runStrategy": strategy})
        else:
            restart = Restart(instance.uid, strategy)
            await self._write(name, machine, restart, {"runStrategy": strategy})
            self._work_queue.add(name)

    async def _reconcile(self, name: Name | None) -> None:
        """Without a name, it takes up the restarts that an earlier server left."""
        if name is None:
            await self._find_restarts()
            return
        machine = await self._read(name.machine, VirtualMachine)
        if not (machine and (restart := _noted(machine))):
            return
        instance, strategy = await self._read(name.instance, Instance), machine.spec.run_strategy
        if strategy != ("Always" if restart.forced else restart.run_strategy):
            await self._write(name, machine, None, {})  # Its owner has set another since.
        elif machine.status.state_change_requests or (
            instance and instance.uid != restart.instance
        ):
            await self._write(name, machine, None, {"runStrategy": restart.run_strategy})
        else:
            if not (instance or restart.forced):
                forced = msgspec.structs.replace(restart, forced=True)
                await self._write(name, machine, forced, {"runStrategy": "Always"})
            self._work_queue.add_after(name, POLL_S)

    async def _find_restarts(self) -> None:
        query = {"labelSelector": f"{label_keys.RESTARTING}={self._pool}"}
        try:
            answer = await self._api.call("GET", f"{GROUP}/virtualmachines", query=query)
        except ApiError as error:
            if error.status in (403, 404):  # An older chart, or a cluster without KubeVirt.
                return
            raise
        for machine in msgspec.json.decode(answer, type=_Machines).items:
            self._work_queue.add(Name(machine.metadata.namespace, machine.name))

    async def _read(self, path: str, kind: type[T]) -> T | None:
        try:
            return msgspec.json.decode(await self._api.call("GET", path), type=kind)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    async def _write(
        self, name: Name, machine: VirtualMachine, restart: Restart | None, spec: Json
    ) -> None:
        """It fails, and so is decided anew, if anyone has changed the machine since it was read."""
        metadata = {
            "resourceVersion": machine.metadata.resource_version,
            "labels": {label_keys.RESTARTING: restart and self._pool},
            "annotations": {
                label_keys.RESTARTING: restart and msgspec.json.encode(restart).decode()
            },
        }
        await self._api.call("PATCH", name.machine, {"metadata": metadata, "spec": spec})


def _noted(machine: VirtualMachine) -> Restart | None:
    with suppress(KeyError, msgspec.DecodeError):
        text = machine.metadata.annotations[label_keys.RESTARTING]
        return msgspec.json.decode(text, type=Restart)
    return None


def _owners_strategy(machine: VirtualMachine, restart: Restart | None) -> str:
    forced = restart and restart.forced and machine.spec.run_strategy == "Always"
    return restart.run_strategy if restart and forced else machine.spec.run_strategy
