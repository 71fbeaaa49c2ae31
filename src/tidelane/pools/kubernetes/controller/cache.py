"""One pool's cache of its cluster: informers for four collections, and indexes over them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from tidelane.model.hardware import Device
from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.client.api import Api
from tidelane.pools.kubernetes.client.informer import Informer
from tidelane.pools.kubernetes.client.objects import (
    NAMESPACES,
    NODES,
    PODS,
    Json,
    Node,
    Object,
    Pod,
    PodTemplate,
)
from tidelane.pools.kubernetes.controller.node_capacity import why_closed
from tidelane.pools.kubernetes.controller.passthrough import kinds_on

T = TypeVar("T", bound=Object)
HOLDER_TEMPLATE, WORK_TEMPLATE = "holder", "work"


class Index(Generic[T]):
    """Objects by a key. Those whose key is empty are left out."""

    def __init__(self, key_of: Callable[[T], str]) -> None:
        self._key_of = key_of
        self.groups: dict[str, dict[str, T]] = defaultdict(dict)

    def __getitem__(self, key: str) -> list[T]:
        return list(self.groups[key].values()) if key in self.groups else []

    def swap(self, before: T | None, after: T | None) -> set[str]:
        """Returns the keys that it touched."""
        old, new = (self._key_of(item) if item else "" for item in (before, after))
        if before and old:
            del self.groups[old][before.uid]
            if not self.groups[old]:
                del self.groups[old]
        if after and new:
            self.groups[new][after.uid] = after
        return {old, new} - {""}


class ClusterCache:
    """Nodes go by Tidelane's names for them, which have the pool's prefix."""

    def __init__(
        self,
        api: Api,
        pool: str,
        namespace: str,
        prefix: str,
        passthrough_gpus: Mapping[str, str] = {},
    ) -> None:
        self._passthrough_gpus = passthrough_gpus
        self.pool, self.namespace, self.prefix = pool, namespace, prefix
        self.on_node: Callable[[str], None] = lambda _: None
        self.on_pod: Callable[[Pod], None] = lambda _: None
        self.nodes: dict[str, Node] = {}
        self.offered: dict[str, Node] = {}
        """Those that have opted in."""
        self.namespaces: set[str] = set()
        """Likewise."""
        self.passthrough: dict[str, dict[str, Device]] = {}
        """For the offered nodes that have GPUs for virtual machines, those by their resource."""
        self.templates: dict[str, PodTemplate] = {}
        self.holders = Index(self._held_node)
        self.placeholders = Index(self._awaited_machine)
        self.foreign_pods = Index(self._foreign_pod_node)
        """Live pods that Tidelane did not place, by node."""
        self.pinned = Index(self.pinned_node)
        """Live pods that have been given devices, by node."""
        self.rivals: dict[str, Pod] = {}
        """Other pods that wait for GPUs, by uid."""
        self.of_workload = Index[Pod](lambda pod: pod.workload)
        self.pods = Informer(api, Pod, PODS, self._pod_changed)
        labelled = {"labelSelector": f"{label_keys.POOL}={pool}"}
        self.opted_in = Informer(api, Object, NAMESPACES, self._namespace_changed, labelled)
        templates = f"{NAMESPACES}/{namespace}/podtemplates"
        self.informers: list[Informer[Any]] = [
            self.pods,
            # All nodes, so that losing the label can be told from being deleted.
            Informer(api, Node, NODES, self._node_changed),
            self.opted_in,
            Informer(api, PodTemplate, templates, self._template_changed),
        ]

    @property
    def fault(self) -> str:
        return next((informer.fault for informer in self.informers if informer.fault), "")

    @property
    def tolerations(self) -> list[Json]:
        """The holder's, which every pod on a borrowed node is given."""
        holder = self.templates.get(HOLDER_TEMPLATE)
        return list(holder.template["spec"].get("tolerations", ())) if holder else []

    @property
    def borrows_single_gpus(self) -> bool:
        """It takes the chart's device plug-in to know which GPU a holder has."""
        return self._chart_setting(label_keys.DELIVERY) == "kubelet"

    @property
    def infers_gangs(self) -> bool:
        return self._chart_setting(label_keys.CONTROLLER_GANGS) == "true"

    @property
    def intercepts_ports(self) -> bool:
        return self._chart_setting(label_keys.INTERCEPT_PORTS) == "true"

    def why_closed(self, node: Node) -> str:
        if not self.is_offered(node):
            return "not in its pool"
        has_slots = node.status.allocatable.get(label_keys.SLOT, "0") != "0"
        if self.borrows_single_gpus and not (has_slots or self.only_passes_through(node)):
            return "without Tidelane's device plug-in"
        return why_closed(node, self.tolerations)

    def only_passes_through(self, node: Node) -> bool:
        return not node.gpus and self.prefix + node.name in self.passthrough

    def is_offered(self, node: Node) -> bool:
        return node.metadata.labels.get(label_keys.POOL) == self.pool

    def usable(self) -> dict[str, Node]:
        """The nodes that are held, or could be."""
        return {
            name: node
            for name, node in self.offered.items()
            if self.free_gpus(name) > 0 and not self.why_closed(node)
        }

    def free_gpus(self, node: str) -> int:
        """Those that other pods leave to borrow."""
        given = sum(pod.gpus for pod in self.foreign_pods[node])
        if given and not self.borrows_single_gpus:
            return 0
        free = self.nodes[node].gpus - given
        for resource in self.passthrough.get(node, ()):
            free += self.nodes[node].count(resource)
            free -= sum(pod.count(resource) for pod in self.foreign_pods[node])
        return free

    def is_held(self, node: str) -> bool:
        return any(
            holder.spec.node_name and not (holder.terminating or holder.finished)
            for holder in self.holders[node]
        )

    def foreign_gpu_pod(self, node: str) -> Pod | None:
        """A pod to which Kubernetes has given some of the node's GPUs."""
        return next((pod for pod in self.foreign_pods[node] if pod.gpus), None)

    def occupants(self, node: str) -> list[Pod]:
        return [pod for pod in self.pinned[node] if self.is_ours(pod)]

    def is_created(self, pod: Pod) -> bool:
        """Whether it is the pod of a Tidelane spec."""
        return self._has_label(pod, label_keys.MADE_BY)

    def node_of(self, pod: Pod) -> str:
        return self.prefix + pod.spec.node_name

    def is_ours(self, pod: Pod) -> bool:
        """Only where the webhook guards them do a pod's labels prove anything."""
        return self.is_created(pod) or pod.metadata.namespace in self.namespaces

    def _chart_setting(self, key: str) -> str:
        work = self.templates.get(WORK_TEMPLATE)
        return work.metadata.annotations.get(key, "") if work else ""

    def _has_label(self, pod: Pod, label: str) -> bool:
        metadata = pod.metadata
        return metadata.namespace == self.namespace and metadata.labels.get(label) == self.pool

    def _held_node(self, pod: Pod) -> str:
        return (
            pod.metadata.annotations.get(label_keys.NODE, "")
            if self._has_label(pod, label_keys.HOLDER)
            else ""
        )

    def _awaited_machine(self, pod: Pod) -> str:
        ours = self._has_label(pod, label_keys.PLACEHOLDER)
        return pod.metadata.annotations.get(label_keys.NODE, "") if ours else ""

    def _foreign_pod_node(self, pod: Pod) -> str:
        ours = pod.allocation or self._held_node(pod)
        return "" if ours or pod.finished or not pod.spec.node_name else self.node_of(pod)

    def pinned_node(self, pod: Pod) -> str:
        live = pod.allocation and not (pod.finished or pod.gated)
        return pod.metadata.annotations.get(label_keys.NODE, "") if live else ""

    def _pod_changed(self, before: Pod | None, after: Pod | None) -> None:
        self.pinned.swap(before, after)
        self.placeholders.swap(before, after)
        self.of_workload.swap(before, after)
        for node in self.holders.swap(before, after) | self.foreign_pods.swap(before, after):
            self.on_node(node)
        if before:
            self.rivals.pop(before.uid, None)
        if after and after.unschedulable and after.gpus and not self._held_node(after):
            self.rivals[after.uid] = after
        if pod := after or before:
            self.on_pod(pod)

    def _node_changed(self, before: Node | None, after: Node | None) -> None:
        node = after or before
        assert node
        name = self.prefix + node.name
        self.nodes.pop(name, None)
        self.offered.pop(name, None)
        self.passthrough.pop(name, None)
        if after:
            self.nodes[name] = after
            if self.is_offered(after):
                self.offered[name] = after
                if kinds := kinds_on(after, self._passthrough_gpus):
                    self.passthrough[name] = kinds
        self.on_node(name)

    def _namespace_changed(self, before: Object | None, after: Object | None) -> None:
        if after and not before:
            self.namespaces.add(after.name)
            for pod in list(self.pods.by_uid.values()):
                if pod.metadata.namespace == after.name:
                    self.on_pod(pod)
        elif before and not after:
            self.namespaces.discard(before.name)

    def _template_changed(self, before: PodTemplate | None, after: PodTemplate | None) -> None:
        if after:
            self.templates[after.name] = after
        elif before:
            self.templates.pop(before.name, None)
        for node in self.nodes:
            self.on_node(node)
