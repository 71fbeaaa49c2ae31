"""The agent's runtime for pods. The server starts and evicts them; this watches and signals.

So an agent needs only to read pods, and a pause waits for no API server.
"""

import asyncio
import signal
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec

from tidelane.agent import control
from tidelane.agent.runtime import Ending
from tidelane.agent.shim import LOG_FILE, SHIM_FILE
from tidelane.host.daemon import woken
from tidelane.host.home import private_folder, write_private
from tidelane.model.protocol import Launch
from tidelane.pools.kubernetes import label_keys, pod_patches
from tidelane.pools.kubernetes.annotations import adopted_uids
from tidelane.pools.kubernetes.client.api import Api
from tidelane.pools.kubernetes.client.informer import Informer
from tidelane.pools.kubernetes.client.objects import PODS, Pod
from tidelane.pools.kubernetes.exit_status import ending_of, launch_fault
from tidelane.pools.kubernetes.node import processes
from tidelane.pools.kubernetes.node.logs import Tail

POLL_S = 0.2


@dataclass(frozen=True)
class NodeConfig:
    """Where an agent is, and where it finds what the kubelet keeps."""

    node: str
    pool: str
    namespace: str
    cgroups: Path
    pod_logs: Path
    controls: Path


class TaskState(msgspec.Struct):
    """What the next agent, and the guard, need to know of a task."""

    uids: list[str]
    """The user's pods that it may consist of. Without any, it is the pod of a spec."""
    cgroups: dict[str, str] = {}
    log_offsets: dict[int, int] = {}
    begun: bool = False


class PodGroup:
    """The pods of one allocation: one, or those of a gang that share this node."""

    def __init__(
        self, config: NodeConfig, informer: Informer[Pod], folder: Path, saved: TaskState
    ) -> None:
        self._config, self._informer, self._folder, self._state = config, informer, folder, saved
        self.host, self.port = "", pod_patches.port_of(folder.name)
        self._pods: dict[str, Pod] = {}
        """As last seen, which for a deleted pod may be before its end."""
        self._tail = Tail(config.pod_logs, folder / LOG_FILE, saved.log_offsets)
        self._begun, self._changed = asyncio.Event(), asyncio.Event()
        self._stopped = self._frozen = False
        self._saved = b""
        self._save()

    def see(self, pod: Pod) -> None:
        """Anyone can put a label on a pod, so only the expected ones count."""
        uids = self._state.uids
        if pod.uid in uids if uids else pod.metadata.namespace == self._config.namespace:
            self._pods[pod.uid] = pod
            self._changed.set()

    async def begun(self) -> None:
        await self._begun.wait()

    def pids(self) -> list[int]:
        return [pid for cgroup in self._state.cgroups.values() for pid in processes.pids_in(cgroup)]

    def freeze(self) -> list[int]:
        self._frozen = True
        return processes.signal_all(self._state.cgroups.values(), signal.SIGSTOP)

    def thaw(self) -> None:
        self._frozen = False
        processes.signal_all(self._state.cgroups.values(), signal.SIGCONT)

    def stop(self) -> None:
        """The server evicts it, and the kubelet's SIGTERM must find it awake."""
        self._stopped = True
        self.thaw()
        self._changed.set()

    async def ending(self) -> Ending:
        try:
            while True:
                await self._poll()
                ending = self._ending()
                while self._tail.copy():
                    await asyncio.sleep(0)
                self._save()
                if ending:
                    return ending
                await woken(self._changed, POLL_S)
        finally:
            self._tail.close()

    async def _poll(self) -> None:
        saved, pods = self._state, list(self._pods.values())
        for pod in pods:
            self._tail.look_for(pod)
            if name := pod.metadata.annotations.get(label_keys.CONTROL):
                self._link(name)
            if pod.uid not in saved.cgroups:
                find = asyncio.to_thread(processes.find_cgroup, self._config.cgroups, pod.uid)
                if cgroup := await find:
                    saved.cgroups[pod.uid] = cgroup
        if running := [pod for pod in pods if pod.status.phase == "Running" and pod.status.pod_ip]:
            address = running[0].status.pod_ip
            self.host, saved.begun = f"[{address}]" if ":" in address else address, True
        if saved.begun and self._informer.listed.is_set():
            self._begun.set()
        if self._frozen:
            self.freeze()  # The kubelet may have started a container since.

    def _ending(self) -> Ending | None:
        if not self._informer.listed.is_set():
            return None
        pods = list(self._pods.values())
        live = [pod for pod in pods if pod.uid in self._informer.by_uid and not pod.finished]
        if live and not (self._state.uids or self._stopped) and (fault := launch_fault(live[0])):
            return Ending(launched=False, fault=fault)
        # A pod that is deleted by force is gone from the API for seconds before it is gone.
        if live or not (pods or self._stopped or self._state.begun) or self.pids():
            return None
        return ending_of(pods, self._stopped)

    def _link(self, name: str) -> None:
        if name.isalnum():
            with suppress(FileExistsError):
                (self._config.controls / name).symlink_to(self._folder / control.FOLDER)

    def _save(self) -> None:
        if (text := msgspec.json.encode(self._state)) != self._saved:
            with suppress(OSError):
                write_private(self._folder / SHIM_FILE, text)
                self._saved = text


class PodRuntime:
    def __init__(self, api: Api, config: NodeConfig) -> None:
        self._config = config
        query = {
            "fieldSelector": f"spec.nodeName={config.node}",
            "labelSelector": label_keys.ALLOCATION,
        }
        self.informer = Informer(api, Pod, PODS, self._changed, query)
        self._groups: WeakValueDictionary[str, PodGroup] = WeakValueDictionary()
        private_folder(config.controls)

    def prepare(self, folder: Path, launch: Launch) -> None:
        """A pod needs nothing in the folder."""

    async def start(self, folder: Path, launch: Launch, env: Mapping[str, str]) -> PodGroup:
        for link in self._config.controls.iterdir():
            if not link.exists():
                link.unlink()
        uids = adopted_uids(launch.owner, launch.spec.labels, self._config.pool)
        return self._group(folder, TaskState(uids))

    async def adopt(self, folder: Path) -> PodGroup | None:
        if (saved := read_task_state(folder)) is None:
            return None
        group = self._group(folder, saved)
        group.thaw()
        return group

    def _group(self, folder: Path, saved: TaskState) -> PodGroup:
        group = self._groups[folder.name] = PodGroup(self._config, self.informer, folder, saved)
        for pod in self.informer.by_uid.values():
            if pod.allocation == folder.name:
                group.see(pod)
        return group

    def _changed(self, before: Pod | None, after: Pod | None) -> None:
        if (pod := after or before) and (group := self._groups.get(pod.allocation)):
            group.see(pod)


def read_task_state(folder: Path) -> TaskState | None:
    try:
        return msgspec.json.decode((folder / SHIM_FILE).read_bytes(), type=TaskState)
    except (OSError, msgspec.DecodeError):
        return None
