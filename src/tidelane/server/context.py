"""The parts of a running server, as routes reach them."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

from fastapi import Depends
from fastapi.requests import HTTPConnection
from sqlalchemy import Engine

from tidelane.core.state.state import State
from tidelane.server.agents import Agents
from tidelane.server.cluster import Cluster
from tidelane.server.gateways import Gateways
from tidelane.server.logs import Logs
from tidelane.store.archive import Archive
from tidelane.store.journal import Journal
from tidelane.store.tokens import Tokens

T = TypeVar("T")


class Context:
    def __init__(self, database: Engine, home: Path, url: str) -> None:
        self.database, self.home, self.url = database, home, url
        self.cluster = Cluster(Journal(database))
        self.archive = Archive(database)
        self.tokens = Tokens(database)
        self.logs = Logs(self.cluster, home / "logs")
        self.agents = Agents(self.cluster, self.logs)
        self.gateways = Gateways(self.cluster, self.tokens)
        self._parts: dict[Callable[[Context], Any], Any] = {}

    @property
    def state(self) -> State:
        return self.cluster.state

    def part(self, make: Callable[["Context"], T]) -> T:
        """The one instance of a part that only some routes need, made on first use."""
        if make not in self._parts:
            self._parts[make] = make(self)
        return cast(T, self._parts[make])


async def _context(connection: HTTPConnection) -> Context:
    return cast(Context, connection.app.state.context)


Server = Annotated[Context, Depends(_context)]
