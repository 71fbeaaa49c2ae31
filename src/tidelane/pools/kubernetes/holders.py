"""Holder pods. One asks Kubernetes for all of a node's GPUs, so that nothing else is given any."""

from copy import deepcopy

from tidelane.model.fleet import Instance, InstanceState, Machine, MachineStage
from tidelane.pools.kubernetes import marks
from tidelane.pools.kubernetes.api import Api
from tidelane.pools.kubernetes.objects import pods_in
from tidelane.pools.kubernetes.view import HOLDER_TEMPLATE, View
from tidelane.pools.kubernetes.wiring import affinity_for


class Holders:
    def __init__(self, api: Api, view: View) -> None:
        self._api, self._view = api, view

    async def create(self, name: str) -> None:
        view, node = self._view, self._view.nodes[name]
        pod = deepcopy(view.templates[HOLDER_TEMPLATE].template)
        metadata, spec = pod.setdefault("metadata", {}), pod["spec"]
        metadata["generateName"] = f"holder-{node.name[:40]}-"
        metadata.setdefault("labels", {})[marks.HOLDER] = view.pool
        metadata.setdefault("annotations", {})[marks.NODE] = name
        spec["affinity"] = affinity_for(node.name, {})
        resources = spec["containers"][0].setdefault("resources", {})
        resources.setdefault("limits", {})[marks.GPU] = str(node.gpus)
        view.pods.note(await self._api.call("POST", pods_in(view.namespace), pod))

    async def release(self, name: str) -> None:
        """Not while a pod still uses its GPUs, as one that a disruption budget protects may."""
        gone = name not in self._view.nodes
        if gone or not self._view.occupants(name):
            for holder in self._view.holders[name]:
                await self._api.delete(holder.path, holder.uid, at_once=gone)

    async def upkeep(self, name: str, machine: Machine | None) -> None:
        """Replace a holder that was deleted or has failed, before another pod takes its place."""
        if name not in self._view.nodes:
            await self.release(name)
            return
        holders = [holder for holder in self._view.holders[name] if not holder.terminating]
        good = sorted((h for h in holders if not h.finished), key=lambda h: not h.spec.node_name)
        needed = machine and machine.held and machine.stage is not MachineStage.RETURNING
        if needed and not good and not self._obstacle(name):
            await self.create(name)
        for holder in holders:
            if holder not in good[:1]:
                await self._api.delete(holder.path, holder.uid)

    def loan(self, name: str, machine: Machine | None) -> Instance | None:
        view, holders = self._view, self._view.holders[name]
        if name not in view.nodes:
            return Instance(name, InstanceState.GONE, note="deleted from Kubernetes")
        if name not in view.offered:
            ending = holders or view.occupants(name)
            return (
                Instance(name, InstanceState.ENDING, note="taken out of its pool")
                if ending
                else None
            )
        if view.is_held(name):
            return Instance(name, InstanceState.HELD)
        wanted = machine and machine.stage is not MachineStage.RETURNING
        if not (holders or view.occupants(name) or (machine and wanted and machine.held)):
            return None
        if (obstacle := self._obstacle(name)) or not wanted:
            return Instance(name, InstanceState.ENDING, note=obstacle)
        return Instance(
            name, InstanceState.PENDING, note=holders[0].unschedulable if holders else ""
        )

    def _obstacle(self, name: str) -> str:
        if rival := self._view.rival(name):
            return f"given to the pod {rival.metadata.namespace}/{rival.name}"
        return self._view.why_closed(self._view.nodes[name])
