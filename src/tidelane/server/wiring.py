"""Every component of a leading server, and the order in which they act.

A component takes what it needs as arguments and registers itself nowhere. Whatever runs at a
commit, at a launch or in the background is named here.
"""

import logging
import os
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tidelane.server.admission import PolicyDryRuns, SpecAdmission
from tidelane.server.auth.audit import AuditLog
from tidelane.server.auth.authentication import authenticate
from tidelane.server.auth.login_attempts import LoginAttempts
from tidelane.server.auth.logins import Logins
from tidelane.server.auth.oidc import OidcAuthenticator
from tidelane.server.auth.owners import Owners
from tidelane.server.auth.streams import OpenStreams
from tidelane.server.billing import Billing
from tidelane.server.budgets import Budgets
from tidelane.server.cluster import Cluster
from tidelane.server.completions import Completions
from tidelane.server.context import Context
from tidelane.server.controllers import event_log
from tidelane.server.controllers.chart import Release, serve_release
from tidelane.server.controllers.demand_queries import DemandQueries
from tidelane.server.controllers.energy import EnergyMeter
from tidelane.server.controllers.interactive import IdleWarnings
from tidelane.server.controllers.pools import PoolDrivers
from tidelane.server.controllers.restore import RestoreHold
from tidelane.server.controllers.retention import LogRetention
from tidelane.server.controllers.schedules import ScheduleReviews
from tidelane.server.forecasts import Forecasts
from tidelane.server.ha.leader import Leader
from tidelane.server.hosting import Hosting
from tidelane.server.launch.data import CopyOrders, with_data
from tidelane.server.launch.launcher import Launcher, LaunchStep
from tidelane.server.launch.ports import with_port
from tidelane.server.launch.secrets import Vault
from tidelane.server.launch.slurm_script import with_slurm_runner
from tidelane.server.links.agents import Agents
from tidelane.server.links.gateways import Gateways
from tidelane.server.links.logs import Logs
from tidelane.server.links.outputs import Outputs
from tidelane.server.links.usage import CallerUsage
from tidelane.server.measuring import UsageRecorder
from tidelane.server.monitoring.gpu_timeline import GpuTimeline
from tidelane.server.monitoring.metrics import Metrics
from tidelane.server.monitoring.monitor import Monitor
from tidelane.server.notifications.delivery import Notifications
from tidelane.server.submission import Submitter
from tidelane.sim.replay import Recorder
from tidelane.store.archive import Archive
from tidelane.store.batch_keys import batch_secret
from tidelane.store.cluster_id import fingerprint
from tidelane.store.journal import Journal
from tidelane.store.secrets import Secrets
from tidelane.store.tokens import Tokens

Controller = Callable[[], Coroutine[Any, Any, None]]
"""Runs for as long as the server leads."""


class WiredServer(NamedTuple):
    context: Context
    controllers: list[Controller]


def wire(leader: Leader, home: Path, url: str, release: Release | None) -> WiredServer:
    # 1. The state, and what is stored beside it.
    database = leader.term.database
    cluster = Cluster(Journal(database))
    archive = Archive(database)
    tokens = Tokens(database)
    vault = Vault(Secrets(database, home / "secrets.key"))
    audit = AuditLog(cluster, database)

    # 2. The way of a workload: admitted, submitted, launched, and waited for.
    admission = SpecAdmission(cluster, vault)
    submitter = Submitter(cluster, archive, admission, audit)
    secret = batch_secret(database)
    launcher = Launcher(cluster, _launch_steps(secret, leader, url, vault))
    completions = Completions()
    notifications = Notifications(cluster, vault.secrets)
    idle_warnings = IdleWarnings(cluster)
    restore_hold = RestoreHold(cluster, first_leader=leader.term.epoch == 1)

    # 3. Pools, agents, gateways and callers.
    hosting = Hosting(cluster, launcher, submitter)
    pools = PoolDrivers(cluster, database, tokens, hosting, home / "pools", url)
    logs = Logs(cluster, Path(os.environ.get("TIDELANE_LOGS") or home / "logs"), vault.redact)
    retention = LogRetention(cluster, logs.folder)
    outputs = Outputs(cluster, logs, retention.max_outputs_mib)
    agents = Agents(cluster, logs, launcher, hosting, CopyOrders(vault.secrets))
    caller_usage = CallerUsage(cluster, database)
    gateways = Gateways(cluster, tokens, caller_usage)
    oidc = OidcAuthenticator(cluster, tokens, gateways)
    logins = Logins(cluster, oidc, vault.secrets, url)
    streams = OpenStreams(partial(authenticate, tokens, oidc, logins))
    owners = Owners(tokens, logins)
    schedule_reviews = ScheduleReviews(cluster, admission, owners, audit)

    # 4. Accounting, forecasts and monitoring.
    billing = Billing(cluster, database)
    budgets = Budgets(cluster, database, billing, vault.secrets, audit)
    usage = UsageRecorder(cluster, database, archive, billing)
    energy = EnergyMeter(cluster, database)
    demand_queries = DemandQueries(cluster)
    forecasts = Forecasts(cluster, database, demand_queries.errors)
    monitor = Monitor(cluster, database, archive, forecasts, billing, caller_usage)
    gpu_timeline = GpuTimeline(cluster, database)
    metrics = Metrics(cluster, monitor, billing, budgets, caller_usage)

    # 5. Inside the transaction of each commit.
    cluster.journal.projections += [billing.project, audit.project, gpu_timeline.project]

    # 6. After each commit. Those that wake a link come first, so its task is the next to run.
    cluster.listeners += [
        launcher.committed,
        agents.committed,
        gateways.committed,
        hosting.committed,
        pools.committed,
        logs.committed,
        outputs.committed,
        completions.committed,
        notifications.committed,
        oidc.committed,
        idle_warnings.committed,
        restore_hold.committed,
        schedule_reviews.committed,
        billing.committed,
        budgets.committed,
        usage.committed,
        forecasts.committed,
        monitor.committed,
    ]

    # 7. After a commit has failed, and the state has been read back from the database.
    cluster.on_reload += [agents.dismiss_all, gateways.refresh, billing.reload, forecasts.renew_all]

    _add_tracing(cluster)

    # 8. In the background.
    controllers: list[Controller] = [
        agents.monitor_heartbeats,
        pools.run,
        logins.run,
        streams.run,
        notifications.run,
        retention.run,
        restore_hold.run,
        schedule_reviews.run,
        billing.run,
        budgets.run,
        usage.run,
        energy.run,
        demand_queries.run,
        forecasts.run,
        monitor.run,
        gpu_timeline.run,
    ]
    context = Context(
        url=url,
        fingerprint=fingerprint(database),
        leader=leader,
        database=database,
        cluster=cluster,
        archive=archive,
        completions=completions,
        tokens=tokens,
        oidc=oidc,
        logins=logins,
        owners=owners,
        login_attempts=LoginAttempts(),
        streams=streams,
        audit=audit,
        vault=vault,
        batch_secret=secret,
        admission=admission,
        policy_dry_runs=PolicyDryRuns(),
        submitter=submitter,
        agents=agents,
        gateways=gateways,
        caller_usage=caller_usage,
        logs=logs,
        outputs=outputs,
        hosting=hosting,
        billing=billing,
        budgets=budgets,
        usage=usage,
        energy=energy,
        forecasts=forecasts,
        monitor=monitor,
        gpu_timeline=gpu_timeline,
        metrics=metrics,
    )
    if release:
        controllers.append(partial(serve_release, release, context))
    return WiredServer(context, controllers)


def _launch_steps(secret: bytes, leader: Leader, url: str, vault: Vault) -> list[LaunchStep]:
    return [
        partial(with_slurm_runner, secret, lambda: [*dict.fromkeys((url, *leader.servers()))]),
        with_port,
        with_data,
        # Last: it replaces the command if a secret is missing, and no later step may undo that.
        vault.with_secrets,
    ]


def _add_tracing(cluster: Cluster) -> None:
    """Listeners that run only where the server's settings ask for them."""
    if event_log.log.isEnabledFor(logging.DEBUG):
        cluster.listeners.append(event_log.log_timeline)
    if path := os.environ.get("TIDELANE_RECORD"):
        recorder = Recorder(Path(path), lambda: cluster.state)
        cluster.listeners.append(recorder.stepped)
        cluster.on_reload.append(recorder.began)
