"""The one question that tools ask `sacctmgr`: which accounts the caller may use."""

import re

from tidelane.batch.flags import flags
from tidelane.model.errors import Refused
from tidelane.policy.permissions import open_queues
from tidelane.server.slurm.invocation import CLUSTER_NAME, Invocation
from tidelane.server.slurm.sacct import Table

_OPTIONS = flags("associations,s noheader,n parsable,p parsable2,P")
_USAGE = 'only "show user NAME format=Account" is supported. Queues are set by "tidelane apply".'


async def sacctmgr(call: Invocation) -> None:
    options, words = call.options(_OPTIONS)
    if not re.fullmatch(r"(show|list) (users?|assoc\w*)", " ".join(words[:2]).lower()):
        raise Refused(_USAGE)
    fields = "Cluster,Account,User"
    for word in words[2:]:
        key, _, value = word.rpartition("=")
        if key.lower() == "format":
            fields = value
        elif key.lower() not in ("", "user", "users", "name"):
            raise Refused(f"{key[:40]}= is not supported: {_USAGE}")
        elif not call.users([value]) <= {call.caller.user, "where", "withassoc"}:
            raise Refused(f"only your own accounts are shown. Write {call.caller.user}.")
    columns = []
    for field in fields.split(",", 10):
        if not (match := re.fullmatch(r"(?i)(cluster|account|user)(?:%(-?\d{1,3}))?", field)):
            raise Refused(f"{field[:40]!r} is not supported. Choose from: Cluster, Account, User.")
        columns.append((match[1].title(), int(match[2] or 10)))
    table, queues = Table(columns, options), open_queues(call.server.state, call.caller)
    call.output += table.heading()
    for account in sorted({name for queue in queues for name in call.queues.accounts_of(queue)}):
        values = {"Cluster": CLUSTER_NAME, "Account": account, "User": call.caller.user}
        call.output.append(table.line([values[name] for name, _ in columns]))
