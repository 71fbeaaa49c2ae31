"""The table of commands, and the running of one."""

from collections.abc import Awaitable, Callable

from tidelane.batch.remote import WAIT
from tidelane.model.errors import Forbidden, NotFound, Refused
from tidelane.server.auth.audit import AuditItem
from tidelane.server.slurm.invocation import Exit, Invocation
from tidelane.server.slurm.sacct import sacct
from tidelane.server.slurm.sacctmgr import sacctmgr
from tidelane.server.slurm.sbatch import sbatch, wait
from tidelane.server.slurm.scancel import scancel
from tidelane.server.slurm.scontrol import scontrol
from tidelane.server.slurm.sinfo import sinfo
from tidelane.server.slurm.squeue import squeue

COMMANDS: dict[str, Callable[[Invocation], Awaitable[None]]] = {
    "sacct": sacct,
    "sacctmgr": sacctmgr,
    "sbatch": sbatch,
    "scancel": scancel,
    "scontrol": scontrol,
    "sinfo": sinfo,
    "squeue": squeue,
    WAIT: wait,
}
_MAX_PROBLEMS_SHOWN = 30


async def run(call: Invocation) -> int:
    """Returns the exit code, which as in Slurm is 1 for every error."""
    try:
        if call.command not in COMMANDS:
            raise NotFound("this server has no such command. Run slurm-commands again.")
        await COMMANDS[call.command](call)
    except Exit as end:
        return end.code
    except (Refused, Forbidden, NotFound) as error:
        causes = error.problems[:_MAX_PROBLEMS_SHOWN] if isinstance(error, Refused) else [error]
        call.errors += (f"{call.command}: error: {cause}" for cause in causes)
        if call.changes:
            outcome = "forbidden" if isinstance(error, Forbidden) else "refused"
            item = AuditItem(f"slurm/{call.command}", outcome, str(error))
            call.server.audit.note(call.caller, call.command, [item])
        return 1
    return 0
