"""What a provider is: three calls, none of which decides anything.

The module `tidelane.pools.NAME` has a function `open_pool(spec, context)` that returns one. It is
called again whenever the pool's spec changes, or after it has raised.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

from tidelane.model.errors import TidelaneError
from tidelane.model.fleet import Inventory, Machine
from tidelane.model.specs.pool import PoolSpec
from tidelane.pools.hosting import SchedulerHandle


class Declined(TidelaneError):
    """A request that certainly created nothing. After any other error it may have."""


@dataclass(frozen=True)
class ProviderContext:
    """What a provider may know of the server."""

    cluster: str
    """Tells this cluster's instances from all others. It lasts as long as the database."""
    url: str
    folder: Path
    """For this pool's scratch files. Another server may take over without them."""
    ticket: Callable[[str], str]
    """Makes the secret with which an agent can join once, as the named node."""
    wake: Callable[[], None]
    """Asks for an inventory now. Call it from the server's loop."""
    scheduler: SchedulerHandle | None = None
    """For a provider that also runs the work."""


class Provider(Protocol):
    """Calls run on the server's loop, so they must not block.

    The message of a `TidelaneError` becomes the pool's reason, and must hold no secret.
    """

    settle_s: float
    """How long after a request its machines may still be missing from an inventory."""
    list_every_s: float

    async def list_instances(self, machines: Sequence[Machine]) -> Inventory:
        """What could be had, and what is held. It never runs beside the other calls."""

    async def request(self, machines: Sequence[Machine]) -> None:
        """Ask for one request's machines, all or none. It is never called twice for them."""

    async def terminate(self, machines: Sequence[Machine]) -> None:
        """Called again and again until an inventory shows them gone."""

    async def close(self) -> None:
        """Let go of connections. Instances stay as they are."""


async def import_slow_libraries(spec: PoolSpec) -> None:
    """On the server's loop, such an import could cost it the leadership."""
    if spec.provider == "kubernetes":
        await asyncio.to_thread(import_module, "kubernetes_asyncio")


def open_provider(spec: PoolSpec, context: ProviderContext) -> Provider:
    try:
        module = import_module(f"tidelane.pools.{spec.provider}")
        return cast(Provider, module.open_pool(spec, context))
    except ModuleNotFoundError as error:
        raise TidelaneError(
            f'the server lacks the package {error.name}. Install "tidelane[{spec.provider}]".'
        ) from None
