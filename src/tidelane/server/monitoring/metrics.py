"""What Prometheus scrapes. The names are public: add to them, never change them."""

from collections.abc import Iterator

from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

import tidelane
from tidelane.core.queries import draws, pool_views, queue_views, ready_replicas, replicas_now
from tidelane.model.specs.queue import MEMORY
from tidelane.model.states import FINISHED, WorkloadState
from tidelane.model.units import SECOND
from tidelane.server.billing import Billing
from tidelane.server.budgets import Budgets
from tidelane.server.cluster import Cluster
from tidelane.server.links.usage import CallerUsage
from tidelane.server.monitoring.counters import TrafficCounters
from tidelane.server.monitoring.families import Families
from tidelane.server.monitoring.history import USES
from tidelane.server.monitoring.monitor import Monitor

_MIB = 1 << 20


class Metrics(Collector):
    def __init__(
        self,
        cluster: Cluster,
        monitor: Monitor,
        billing: Billing,
        budgets: Budgets,
        usage: CallerUsage,
    ) -> None:
        self._usage = usage
        self._cluster, self._monitor = cluster, monitor
        self._billing, self._budgets = billing, budgets
        self._make = Families()

    def exposition(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._gpus()
        yield from self._hosts()
        yield from self._queues()
        yield from self._handovers()
        yield from self._services()
        yield from self._pools()
        yield from self._power()
        yield from self._money()
        yield from self._itself()

    def _gpus(self) -> Iterator[Metric]:
        make, counters, total = self._make, self._monitor.counters, self._monitor.counters.total
        groups = self._monitor.sample.gpus.items()
        yield make.gauge(
            "gpus",
            "GPUs by what they do. The uses add up to the fleet.",
            ("pool", "model", "use"),
            (((*group, use), getattr(sums, use)) for group, sums in groups for use in USES),
        )
        yield make.single(
            "replica_gpus",
            "GPUs that have a ready replica on them, lent between its requests or not.",
            sum(sums.replicas for _, sums in groups),
        )
        yield make.total(
            "gpu_capacity_seconds",
            "GPU time that the fleet has had.",
            sum(getattr(total, use) for use in USES),
        )
        yield make.total(
            "gpu_allocated_seconds",
            "GPU time that was booked, whether or not it was used.",
            total.serving + total.training + total.held,
        )
        yield make.total(
            "gpu_busy_seconds",
            "GPU time in which kernels ran or, where no driver measures that, processes worked.",
            counters.busy_s,
        )
        yield make.counter(
            "gpu_useful_seconds",
            "GPU time that served requests, or did training that was kept.",
            ("use",),
            [(("serving",), total.serving), (("training",), counters.kept_training_s)],
        )

    def _hosts(self) -> Iterator[Metric]:
        make, sample = self._make, self._monitor.sample
        yield make.gauge("nodes", "Nodes by state.", ("pool", "state"), sample.nodes.items())
        for name, unit, host, scale in (
            ("cpu", "cores", sample.cpu_milli, 0.001),
            ("memory", "bytes", sample.memory_mib, _MIB),
        ):
            for part, help_ in (
                ("capacity", "What the nodes have."),
                ("booked", "What workloads have booked."),
                ("used", "What workloads use."),
            ):
                yield make.single(f"{name}_{part}_{unit}", help_, getattr(host, part) * scale)

    def _queues(self) -> Iterator[Metric]:
        make, state, counts = self._make, self._cluster.state, self._monitor.workload_index.counts
        yield make.gauge(
            "workloads",
            "Workloads that have not ended, by state.",
            ("type", "state"),
            (
                ((type_, condition.value), counts[type_, condition])
                for type_ in ("job", "service")
                for condition in WorkloadState
                if condition not in FINISHED
            ),
        )
        queues = [((queue.name,), queue) for queue in queue_views(state)]
        for name, field, help_ in (
            ("used_gpus", "used", "GPUs that a queue holds, with the queues below it."),
            ("guaranteed_gpus", "guarantee", "GPUs that it can always get."),
            ("limit_gpus", "limit", "The most GPUs that it may hold, if it has a limit."),
            ("waiting_jobs", "waiting", "Its jobs that could start if there were room."),
        ):
            values = ((label, getattr(queue, field)) for label, queue in queues)
            yield make.gauge(
                f"queue_{name}", help_, ("queue",), (v for v in values if v[1] is not None)
            )
        for name, field, help_ in (
            ("used", "used", "What a queue holds of a resource other than GPUs."),
            ("guaranteed", "guarantee", "What it can always get of that resource."),
            ("limit", "limit", "Its limit on that resource, if it has one."),
        ):
            amounts = (
                ((*label, quota.resource), amount * (_MIB if quota.resource == MEMORY else 1))
                for label, queue in queues
                for quota in queue.by_resource
                if (amount := getattr(quota, field)) is not None
            )
            yield make.gauge(f"queue_resource_{name}", help_, ("queue", "resource"), amounts)
        ages_s = (
            ((key.queue,), (state.now - alike.head.submitted_ns) / SECOND)
            for key, alike in state.pending.classes.items()
        )
        yield make.worst(
            "queue_oldest_job_age_seconds",
            "The time since its oldest waiting job was submitted.",
            ("queue",),
            [*((label, 0) for label, _ in queues), *ages_s],
        )
        yield make.histogram(
            "queue_wait_seconds",
            "From a job's submission to its first start.",
            ("queue",),
            (((queue,), waits) for queue, waits in self._monitor.counters.waits.items()),
        )

    def _handovers(self) -> Iterator[Metric]:
        counters = self._monitor.counters
        yield self._make.histogram(
            "handover_seconds",
            "From the need for a GPU until the job on it was seen to have given way.",
            ("rung",),
            (((rung,), times) for rung, times in counters.handovers.items()),
        )
        yield self._make.total(
            "lost_work_gpu_seconds",
            "GPU time since the last checkpoint that evictions and failures threw away.",
            counters.total.lost,
        )

    def _services(self) -> Iterator[Metric]:
        make, state, by = self._make, self._cluster.state, ("service",)
        services = [state.workloads[id_] for id_ in state.services]
        named = [((f"{service.owner}/{service.name}",), service) for service in services]
        traffic = [
            (name, self._monitor.counters.traffic.get(s.id) or TrafficCounters())
            for name, s in named
        ]
        yield make.gauge(
            "service_ready_replicas",
            "Replicas that can answer.",
            by,
            ((name, len(ready_replicas(state, service.id))) for name, service in named),
        )
        yield make.gauge(
            "service_demand_replicas",
            "Replicas that the traffic needs now.",
            by,
            ((name, replicas_now(state, service)) for name, service in named),
        )
        known = self._monitor.outlook.by_service
        expected = [(name, known[service.id]) for name, service in named if service.id in known]
        yield make.gauge(
            "service_forecast_replicas",
            "The peak of demand that was predicted for these five minutes.",
            by,
            ((name, forecast.replicas[0]) for name, forecast in expected),
        )
        yield make.gauge(
            "service_forecast_error_replicas",
            "The prediction for the last five minutes, less their true peak.",
            by,
            ((name, forecast.error) for name, forecast in expected if forecast.error is not None),
        )
        yield make.counter(
            "gateway_requests",
            "Requests that the gateways took in.",
            by,
            ((name, seen.requests) for name, seen in traffic),
        )
        yield make.counter(
            "gateway_failures",
            "Requests that were answered with a status of 500 or above.",
            by,
            ((name, seen.failures) for name, seen in traffic),
        )
        yield make.counter(
            "gateway_tokens",
            "Tokens that callers sent and were sent.",
            ("service", "served_model", "direction"),
            self._usage.tokens.items(),
        )
        yield make.histogram(
            "gateway_latency_seconds",
            "From a request's arrival to the first byte of its answer.",
            by,
            ((name, seen.latency) for name, seen in traffic),
        )
        yield make.histogram(
            "gateway_time_to_first_token_seconds",
            "From a request's arrival to the first byte of the body of a successful answer.",
            by,
            ((name, seen.first_token) for name, seen in traffic),
        )
        yield make.histogram(
            "gateway_inter_token_latency_seconds",
            "Between two pieces of the body of a successful answer.",
            by,
            ((name, seen.token_gap) for name, seen in traffic),
        )

    def _pools(self) -> Iterator[Metric]:
        make, pools = self._make, pool_views(self._cluster.state)
        yield make.gauge(
            "pool_machines",
            "A pool's machines, from the request to the confirmed return.",
            ("pool", "state"),
            [
                *(((pool.name, "joined"), 0) for pool in pools),
                *(((pool.name, m.state), 1) for pool in pools for m in pool.machines),
            ],
        )
        yield make.gauge(
            "pool_troubled",
            "1 if it cannot get nodes.",
            ("pool",),
            (((pool.name,), pool.state == "troubled") for pool in pools),
        )

    def _power(self) -> Iterator[Metric]:
        known = [draw for draw in draws(self._cluster.state).values() if draw.source != "unknown"]
        yield self._make.gauge(
            "power_watts",
            "Power drawn: by GPUs as NVML measures it, or by whole nodes as declared.",
            ("source",),
            (((draw.source,), draw.watts) for draw in known),
        )
        yield self._make.single(
            "power_saved_watts",
            "What the nodes that are powered off would draw if they idled.",
            sum(draw.saved_watts for draw in known),
        )

    def _money(self) -> Iterator[Metric]:
        make, currency = self._make, self._billing.currency
        groups = self._monitor.sample.gpus.items()
        yield make.gauge(
            "cost_per_second",
            "What the GPUs cost just now, used or not.",
            ("pool", "currency"),
            (((pool, currency), sums.hourly_cost / 3600) for (pool, _), sums in groups),
        )
        spent = [((currency,), self._monitor.counters.total.cost)]
        yield make.counter("cost", "What the GPUs have cost, used or not.", ("currency",), spent)
        yield make.worst(
            "budget_spent_ratio",
            "The part of a budget that is spent in this period.",
            ("budget",),
            (
                ((budget.name,), budget.spent / budget.limit if budget.limit else 1)
                for budget in self._budgets.views
            ),
        )

    def _itself(self) -> Iterator[Metric]:
        make, version = self._make, tidelane.__version__
        yield make.gauge("build_info", "The server's version.", ("version",), [((version,), 1)])
        yield make.histogram(
            "step_seconds",
            "One decision of the scheduler, with its commit.",
            (),
            [((), self._monitor.counters.steps)],
        )
        failing = bool(self._cluster.failure)
        yield make.single("commit_failing", "1 if the last commit failed.", failing)
        for family in PROCESS_COLLECTOR.collect():
            family.name = f"tidelane_{family.name}"
            family.samples = [s._replace(name=f"tidelane_{s.name}") for s in family.samples]
            yield family
