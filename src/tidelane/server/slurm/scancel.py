"""`scancel`."""

import asyncio
import signal
from functools import partial

from tidelane.batch.entering import signal_command
from tidelane.batch.flags import flags
from tidelane.model.errors import Refused, TidelaneError
from tidelane.model.events import Cancel
from tidelane.model.records import Submitted, Workload, template_of
from tidelane.model.states import Stage
from tidelane.server.acting import audit_item
from tidelane.server.auth.roles import owns
from tidelane.server.links.node_client import run_inside
from tidelane.server.slurm import selection
from tidelane.server.slurm.invocation import Exit, Invocation, Options, in_slices

_OPTIONS = flags("""
    account,A= batch,b clusters,M= ctld full,f jobname= me name,n= nodelist,w= partition,p= qos,q=
    quiet,Q signal,s= state,t= user,u= verbose,v
""")
_FILTERS = ("account", "jobname", "name", "nodelist", "partition", "qos", "state", "user")
_AT_ONCE = 200
_DENIED, _UNKNOWN = "Access/permission denied", "Invalid job id specified"


async def scancel(call: Invocation) -> None:
    options, operands = call.options(_OPTIONS)
    call.check_may_change()
    _refuse_empty(options, operands)
    ids, wanted = selection.parse_ids(operands), selection.JobFilter(call, options)
    number = _signal_number(options["signal"]) if "signal" in options else None
    if step := next((id_ for id_ in ids if id_.step), None):
        raise Refused(f"{step}.{step.step}: a single step cannot be signalled. Name its job.")
    if not (ids or wanted):
        raise Refused("No job identification provided")
    signals = number not in (None, signal.SIGKILL)

    found: list[Submitted]
    if wanted or signals:
        workloads = await selection.named(call, ids) if ids else selection.active(call)
        meant = [w for w in workloads if ids or wanted.users or owns(call.caller, w)]
        jobs = await wanted.among(meant)
        found = [job.workload for job in jobs if job.state in wanted.states or not wanted.states]
    else:
        found = list(filter(None, await in_slices(partial(selection.find, call), ids)))
    found = [each for each in found if each.finished_ns is None]
    if signals and ids and not found:
        _complain(call, str(ids[0]), _UNKNOWN)
    if others := [each for each in found if not owns(call.caller, template_of(each))]:
        for each in others:
            _complain(call, each.id, _DENIED)
        item = audit_item(template_of(others[0]))._replace(outcome="forbidden")
        call.server.audit.note(call.caller, "cancel", [item])
    own = [each for each in found if owns(call.caller, template_of(each))]

    for start in range(0, len(own), _AT_ONCE):
        some = own[start : start + _AT_ONCE]
        if number and signals:
            await asyncio.gather(*(_signal(call, template_of(e), number, options) for e in some))
        else:
            await asyncio.gather(*(_cancel(call, each, force=bool(number)) for each in some))
    if call.errors:
        raise Exit(1)


def _refuse_empty(options: Options, operands: list[str]) -> None:
    """A shell variable that is not set would otherwise drop its filter, and more jobs would go."""
    filters = [(f"--{name}", options[name]) for name in _FILTERS if name in options]
    for what, value in (*filters, *(("a job id", word) for word in operands)):
        if not value.strip(", \t\n"):
            raise Refused(f"{what} is empty. Give it a value, or leave it out.")


async def _cancel(call: Invocation, found: Submitted, force: bool) -> None:
    event = Cancel(found.id, f"cancelled by {call.caller.user}", force)
    items = [audit_item(template_of(found))]
    await call.server.audit.ask(call.caller, "cancel", event, lambda _: items)


async def _signal(call: Invocation, job: Workload, number: int, options: Options) -> None:
    first = next(iter(call.server.state.members(job.id)), None)
    if not job.job.slurm:
        _complain(call, job.id, "only a job from sbatch takes signals")
    elif not first or first.stage is not Stage.RUNNING:
        _complain(call, job.id, "Job is not running")
    else:
        to = "all" if "full" in options else "script" if "batch" in options else "steps"
        call.server.audit.note(call.caller, "signal", [audit_item(job, f"signal {number}")])
        try:
            if await run_inside(call.server.state, first, signal_command(number, to)):
                _complain(call, job.id, "its script did not get the signal")
        except TidelaneError as error:
            _complain(call, job.id, str(error))


def _signal_number(text: str) -> int:
    known = {key: s.value for s in signal.Signals for key in (s.name[3:], str(s.value))}
    if not (number := known.get(text.upper().removeprefix("SIG"))):
        raise Refused(f"Unknown job signal: {text[:40]}")
    return number


def _complain(call: Invocation, id_: str, cause: str) -> None:
    call.errors.append(f"scancel: error: Kill job error on job id {id_.replace('.', '_')}: {cause}")
