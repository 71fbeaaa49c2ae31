"""Where Slurm's commands arrive. `tidelane.batch.remote` describes the bytes."""

from contextlib import suppress
from datetime import timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

from fastapi import APIRouter, Request, Response

from tidelane.model.errors import Refused
from tidelane.model.identity import PEOPLE, Identity
from tidelane.server.auth import job_tokens
from tidelane.server.auth.roles import Needs, identify, token_of
from tidelane.server.context import Context
from tidelane.server.slurm import commands
from tidelane.server.slurm.invocation import Invocation, printable

router = APIRouter(include_in_schema=False)

MAX_WORDS = 25_000


@router.post("/slurm/{command}")
async def run(command: str, request: Request) -> Response:
    """Each command checks that a viewer only reads, and writes to the audit log what it changes."""
    server: Context = request.app.state.context
    caller = await _caller(server, request)
    try:
        call = _invocation(server, caller, command, await request.body())
    except (ValueError, OverflowError):
        raise Refused("the request is not that of one of Slurm's commands.") from None
    code = await commands.run(call)
    errors, output = (
        "".join([f"{printable(line)}\n" for line in lines]) for lines in (call.errors, call.output)
    )
    answer = f"{code}\0{call.follow_up}\0{errors}\0{output}".encode(errors="replace")
    return Response(answer, media_type="application/octet-stream")


async def _caller(server: Context, request: Request) -> Identity:
    if (token := token_of(request)).startswith(job_tokens.PREFIX):
        return job_tokens.identify_job(server.batch_secret, server.state, server.owners, token)
    return Needs(*PEOPLE).checked(await identify(request))


def _invocation(server: Context, caller: Identity, command: str, body: bytes) -> Invocation:
    head, _, rest = body.partition(b"\0")
    word_count, variable_count, has_script = map(int, head.split())
    if word_count > MAX_WORDS:
        raise Refused(f"the command is above the limit of {MAX_WORDS} words. Give it in parts.")
    *parts, script = rest.split(b"\0", 5 + word_count + variable_count)
    key, cwd, user, zone, offset_s, *texts = (
        part.decode(errors="surrogateescape") for part in parts
    )
    words = [word.encode(errors="replace").decode() for word in texts[:word_count]]
    return Invocation(
        server=server,
        caller=caller,
        command=command[:40],
        words=words,
        env={name: value for name, _, value in (t.partition("=") for t in texts[word_count:])},
        cwd=cwd,
        zone=_zone(zone, int(offset_s[:7])),
        unix_user=user,
        key=key,
        script=script if has_script else None,
    )


def _zone(name: str, offset_s: int) -> tzinfo:
    with suppress(KeyError, ValueError, OSError):
        return ZoneInfo(name)
    return timezone(timedelta(seconds=offset_s))
