"""The warnings that budgets have given, so that a restart neither repeats nor loses one."""

from typing import Any

from sqlalchemy import (
    Engine,
    insert,
    select,
    update,
)

from tidelane.store.schema import budget_alerts


class Alerts:
    def __init__(self, database: Engine) -> None:
        self._database = database
        with database.connect() as connection:
            rows = connection.execute(select(budget_alerts)).all()
        self.given = {row.id for row in rows}
        self.waiting = {row.id: (row.time_ns, row.message) for row in rows if not row.delivered}

    def add(self, id_: str, now_ns: int, message: dict[str, Any]) -> None:
        row = {"id": id_, "time_ns": now_ns, "message": message, "delivered": False}
        with self._database.begin() as connection:
            connection.execute(insert(budget_alerts), row)
        self.given.add(id_)
        self.waiting[id_] = now_ns, message

    def close(self, id_: str) -> None:
        done = update(budget_alerts).where(budget_alerts.c.id == id_).values(delivered=True)
        with self._database.begin() as connection:
            connection.execute(done)
        del self.waiting[id_]
