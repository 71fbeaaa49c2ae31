"""The token with which a script's job calls Slurm's commands. It opens nothing else."""

import hmac
from dataclasses import replace

from tidelane.core.queries import ClusterState
from tidelane.model.errors import Unauthenticated
from tidelane.model.identity import Identity, Role
from tidelane.model.records import Workload
from tidelane.server.auth.owners import Owners

PREFIX = "tl-job:"


def job_token(secret: bytes, job: Workload) -> str:
    signed = f"commands of {job.id}/{job.attempt}/{job.submitted_ns}".encode()
    return f"{PREFIX}{job.id}:{hmac.digest(secret, signed, 'sha256').hex()}"


def identify_job(secret: bytes, state: ClusterState, owners: Owners, token: str) -> Identity:
    """Its owner as a member, for as long as this run of the job is placed."""
    job = state.workloads.get(token.removeprefix(PREFIX).partition(":")[0])
    placed = job and state.members(job.id)
    if not (
        job and placed and hmac.compare_digest(token.encode(), job_token(secret, job).encode())
    ):
        raise Unauthenticated("the token is that of a job which is not running.")
    owner = owners.of(state.arrays[job.array].template if job.array else job)
    return replace(owner, role=Role.MEMBER) if owner.admin else owner
