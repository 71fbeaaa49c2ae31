"""What a server does besides answering requests.

Each module here has a function `begin(context)`. It is called once, before the first step, to
register listeners and hooks. It may return a coroutine, which then runs as long as the server does.
"""

import pkgutil
from collections.abc import Coroutine
from importlib import import_module
from typing import Any

from tidelane.server.context import Context

Controller = Coroutine[Any, Any, None]


def begin_duties(context: Context) -> list[Controller]:
    modules = (import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__))
    return [duty for module in modules if (duty := module.begin(context))]
