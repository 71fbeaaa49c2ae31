"""The services, model names and credentials that a gateway knows, and who may call what."""

import time
from typing import NamedTuple

from tidelane.model.identity import digest
from tidelane.model.protocol import ApiKey, Route, Routes


class Caller(NamedTuple):
    user: str = ""
    key: ApiKey | None = None
    digest: str = ""
    """Of its key or token. It is empty for a caller who has shown neither."""
    lapsed: bool = False
    """What it showed is one of ours, but expired or revoked. No replica may see that either."""

    def may_call(self, route: Route) -> bool:
        if not route.auth:
            return True
        return route.prefix[1:] in self.key.services if self.key else bool(self.digest)


ANONYMOUS = Caller()


class Directory:
    def __init__(self, routes: Routes, before: "Directory | None" = None) -> None:
        self._passes, self._keys = routes.passes, routes.keys
        self.by_prefix = {r.prefix: r for r in routes.routes if r.only_for is None}
        self.by_model = {name: r for r in self.by_prefix.values() for name in r.models}
        # The server gives a name to one service. Should two claim it, its traffic stays put.
        for name, holder in before.by_model.items() if before else ():
            if (route := self.by_prefix.get(holder.prefix)) and name in route.models:
                self.by_model[name] = route

    def identify(self, credential: str) -> Caller:
        hashed = digest(credential)
        if (key := self._keys.get(hashed)) and key.expires_ns > time.time_ns():
            return Caller(key.owner, key, hashed)
        if (holder := self._passes.get(hashed)) and holder.expires_ns > time.time_ns():
            return Caller(holder.user, None, hashed)
        return Caller(lapsed=True) if holder or credential.startswith("tl_") else ANONYMOUS
