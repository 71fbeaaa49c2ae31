"""Keeping the ledger and the budgets."""

from tidelane.host.daemon import race
from tidelane.server.billing import Billing
from tidelane.server.budgets import Budgets
from tidelane.server.context import Context
from tidelane.server.duties import Duty


def begin(context: Context) -> Duty:
    billing, budgets = context.part(Billing), context.part(Budgets)

    async def keep() -> None:
        await race(billing.keep_settled(), budgets.keep())

    return keep()
