"""Who is calling."""

import hashlib
import hmac
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

GROUP_MARK = "group:"
LINK_PARAMETER = "tidelane-link"
WHOLE_PATH = "/-/"
"""Below a job's URL, a path that starts so reaches the job with its prefix, as Jupyter needs."""
LOGIN_PREFIX = "tl_login_"
"""Begins the token of a login through an identity provider."""


class Role(StrEnum):
    VIEWER = "viewer"
    MEMBER = "member"
    ADMIN = "admin"
    AGENT = "agent"
    """Speaks for the one node that has the identity's name."""
    GATEWAY = "gateway"
    JOIN = "join"
    """Good for one thing, once: getting the agent's token of the node that has its name."""


PEOPLE = (Role.VIEWER, Role.MEMBER, Role.ADMIN)
"""Each may do all that the one before it may."""


@dataclass(frozen=True)
class Identity:
    user: str
    role: Role
    groups: tuple[str, ...] = ()

    @property
    def admin(self) -> bool:
        return self.role is Role.ADMIN

    def among(self, names: Iterable[str]) -> bool:
        """Whether a list such as `[ada, group:research]` takes it in. `*` is everyone."""
        own = {"*", self.user, *(GROUP_MARK + group for group in self.groups)}
        return not own.isdisjoint(names)


SERVER = Identity("(tidelane)", Role.ADMIN)
"""Who the audit log names for what the server does by itself. No user can have this name."""
KUBERNETES = Identity("(kubernetes)", Role.ADMIN)
"""Who applies custom resources and the chart's pool, and so owns what they declare."""


def digest(token: str) -> str:
    """What is kept in a token's place. Tokens are random, so a fast hash is enough."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def link_for(token_digest: str, job: str, key: str) -> str:
    """Opens the port of one job, for as long as the token that asked for it is good."""
    signed = f"{token_digest} {job}".encode(errors="replace")
    return f"{token_digest}.{hmac.new(key.encode(), signed, 'sha256').hexdigest()[:32]}"


def bearer_token(authorization: str) -> str:
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""
