"""Which of the site's health checks each node is to run, and what it says of them."""

from tidelane.core.queries import NodeInfo
from tidelane.model.events import NodeChecked
from tidelane.model.protocol import HealthCheck
from tidelane.model.specs.health_check import HealthCheckSpec
from tidelane.model.states import ClosedBy
from tidelane.server.cluster import Cluster


class SiteChecks:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._specs: list[HealthCheckSpec] | None = None

    def forget(self) -> None:
        """One has been applied or deleted."""
        self._specs = None

    def of(self, info: NodeInfo) -> tuple[HealthCheck, ...]:
        if self._specs is None:
            self._specs = self._cluster.state.declared(HealthCheckSpec)
        return tuple(
            HealthCheck(spec.name, _command(spec), spec.timeout, spec.every)
            for spec in self._specs
            if info.matches(tuple(spec.selector.items()))
        )

    def heard(self, name: str, failure: str | None) -> None:
        """Every heartbeat repeats the verdict, and the core is told when the record differs."""
        node = self._cluster.state.nodes.get(name)
        if node and failure is not None:
            is_wrong = not node.closed if failure else node.closed_by is ClosedBy.HEALTH_CHECK
            if is_wrong or failure != node.failed_check:
                self._cluster.post(NodeChecked(name, failure))


def _command(spec: HealthCheckSpec) -> tuple[str, ...]:
    return ("/bin/sh", "-c", spec.run) if isinstance(spec.run, str) else spec.run
