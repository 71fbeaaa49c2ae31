"""`sbatch`. It reads a script just as `tidelane sbatch` does."""

import asyncio
import os
from contextlib import suppress
from datetime import datetime

from tidelane.batch.remote import MAX_SCRIPT_BYTES, SEND_SCRIPT, WAIT
from tidelane.formats.sbatch.job import read_job
from tidelane.formats.sbatch.options import OWN, READ, Option, from_command_line
from tidelane.formats.text import decode_text
from tidelane.model.errors import Refused
from tidelane.model.records import JobArray, Workload
from tidelane.model.states import WorkloadState
from tidelane.server.names import resolve
from tidelane.server.slurm import selection
from tidelane.server.slurm.invocation import Exit, Invocation

_LONG_POLL_S = 20
_ONLY_IN_TIDELANE = ("dry-run", "json")


async def sbatch(call: Invocation) -> None:
    if call.words[:1] in (["-V"], ["--version"]):
        call.answer_help({"version": ""}, {})
    given, rest = from_command_line(call.words)
    flags = {option.name: option.value for option in given}
    call.answer_help(flags, {n: f for n, f in (READ | OWN).items() if n not in _ONLY_IN_TIDELANE})
    call.check_may_change()
    if foreign := [name for name in _ONLY_IN_TIDELANE if name in flags]:
        raise Refused(f'--{foreign[0]} is an option of "tidelane sbatch". Use that.')
    if "wrap" in flags:
        if rest:
            raise Refused(f"--wrap stands for a script, so remove {rest[0]!r} or quote it.")
        script, source = f"#!/bin/sh\n{flags['wrap']}\n", "wrap"
    elif call.script is None:
        call.follow_up = f"{SEND_SCRIPT} {len(call.words) - len(rest)}"
        return
    else:
        source = rest[0] if rest and rest[0] != "-" else "<stdin>"
        if len(call.script) > MAX_SCRIPT_BYTES:
            raise Refused(f"{source} is above the limit of {MAX_SCRIPT_BYTES >> 20}MiB.")
        script = decode_text(call.script, source)

    job = read_job(script, source, given, rest[1:], call.env, datetime.now(call.zone))
    folder = job.options.get("chdir", Option("chdir", ".")).value
    inherited, held = job.inherited(call.env)
    spec = job.spec | {
        "workdir": os.path.normpath(os.path.join(call.cwd, folder)),
        "env": {**inherited, "SLURM_SUBMIT_DIR": call.cwd, **job.spec.get("env", {})},
    }
    if job.singleton:
        spec["after_any"] = [*spec.get("after_any", ()), *_namesakes(call, job.spec["name"])]
    tries = "test-only" in job.options
    [applied] = await call.server.submitter.submit(
        call.caller, [spec], key=call.key, always_new=True, dry_run=tries
    )
    warnings = job.warnings + applied.warnings
    if held:
        warnings.append(f"not passing on {', '.join(held)}. To do so, add --export=ALL,{held[0]}.")
    call.errors += (f"sbatch: warning: {warning}" for warning in warnings)
    id_ = (applied.id or "").partition(".")[0]
    if tries:
        call.errors.append("sbatch: the job would be accepted")
        return
    if "quiet" not in job.options:
        call.output.append(id_ if "parsable" in job.options else f"Submitted batch job {id_}")
    if "wait" in job.options:
        call.follow_up = f"{WAIT} {id_}"


async def wait(call: Invocation) -> None:
    """The rest of `sbatch --wait`. For an array, Slurm returns the highest exit code."""
    found = resolve(call.server, call.caller, "".join(call.words[:1]))
    if found.finished_ns is None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONG_POLL_S):
                await call.server.completions.wait(found.id)
        call.follow_up = f"{WAIT} {found.id}"
    elif isinstance(found, JobArray):
        jobs = await asyncio.to_thread(call.server.archive.jobs_of, found.id)
        raise Exit(max(map(_exit_code, jobs)))
    else:
        raise Exit(_exit_code(found))


def _exit_code(job: Workload) -> int:
    return 0 if job.outcome is WorkloadState.SUCCEEDED else job.exit_code or 1


def _namesakes(call: Invocation, name: str) -> list[str]:
    own = (job for job in selection.active(call) if job.owner == call.caller.user)
    return sorted({job.array or job.id for job in own if job.spec.name == name})
