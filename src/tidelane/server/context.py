"""The components of a running server, as routes reach them."""

from dataclasses import dataclass
from typing import Annotated, cast

from fastapi import Depends
from fastapi.requests import HTTPConnection
from sqlalchemy import Engine

from tidelane.core.queries import ClusterState
from tidelane.server.admission import PolicyDryRuns, SpecAdmission
from tidelane.server.auth.audit import AuditLog
from tidelane.server.auth.login_attempts import LoginAttempts
from tidelane.server.auth.logins import Logins
from tidelane.server.auth.oidc import OidcAuthenticator
from tidelane.server.auth.owners import Owners
from tidelane.server.auth.streams import OpenStreams
from tidelane.server.billing import Billing
from tidelane.server.budgets import Budgets
from tidelane.server.cluster import Cluster
from tidelane.server.completions import Completions
from tidelane.server.controllers.energy import EnergyMeter
from tidelane.server.forecasts import Forecasts
from tidelane.server.ha.leader import Leader
from tidelane.server.hosting import Hosting
from tidelane.server.launch.secrets import Vault
from tidelane.server.links.agents import Agents
from tidelane.server.links.gateways import Gateways
from tidelane.server.links.logs import Logs
from tidelane.server.links.outputs import Outputs
from tidelane.server.links.usage import CallerUsage
from tidelane.server.measuring import UsageRecorder
from tidelane.server.monitoring.gpu_timeline import GpuTimeline
from tidelane.server.monitoring.metrics import Metrics
from tidelane.server.monitoring.monitor import Monitor
from tidelane.server.submission import Submitter
from tidelane.store.archive import Archive
from tidelane.store.tokens import Tokens


@dataclass(frozen=True, kw_only=True)
class Context:
    """Built by `wiring.py` each time that this server becomes the leader. A standby has none."""

    url: str
    fingerprint: str
    """Of the cluster. See `store/cluster_id.py`."""
    leader: Leader
    database: Engine
    """It refuses every write once another server has taken over."""
    cluster: Cluster
    archive: Archive
    completions: Completions

    tokens: Tokens
    oidc: OidcAuthenticator
    logins: Logins
    owners: Owners
    login_attempts: LoginAttempts
    streams: OpenStreams
    audit: AuditLog
    vault: Vault
    batch_secret: bytes
    """Signs the keys and tokens of Slurm scripts' jobs."""

    admission: SpecAdmission
    policy_dry_runs: PolicyDryRuns
    submitter: Submitter

    agents: Agents
    gateways: Gateways
    caller_usage: CallerUsage
    logs: Logs
    outputs: Outputs
    hosting: Hosting

    billing: Billing
    budgets: Budgets
    usage: UsageRecorder
    energy: EnergyMeter

    forecasts: Forecasts
    monitor: Monitor
    gpu_timeline: GpuTimeline
    metrics: Metrics

    @property
    def state(self) -> ClusterState:
        return self.cluster.state


async def _context(connection: HTTPConnection) -> Context:
    return cast(Context, connection.app.state.context)


Server = Annotated[Context, Depends(_context)]
