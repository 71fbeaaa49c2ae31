"""Keeping the ledger and the budgets."""

from tidelane.host.daemon import race
from tidelane.server.billing import Billing
from tidelane.server.budgets import Budgets
from tidelane.server.context import Context
from tidelane.server.controllers import Controller


def begin(context: Context) -> Controller:
    billing, budgets = context.part(Billing), context.part(Budgets)

    async def keep() -> None:
        await race(billing.keep_settled(), budgets.keep())

    return keep()
