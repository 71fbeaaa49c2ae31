"""Who is calling."""

import hashlib
from dataclasses import dataclass
from enum import StrEnum


class Role(StrEnum):
    VIEWER = "viewer"
    MEMBER = "member"
    ADMIN = "admin"
    AGENT = "agent"
    """Speaks for the one node that has the identity's name."""
    GATEWAY = "gateway"


@dataclass(frozen=True)
class Identity:
    user: str
    role: Role
    groups: tuple[str, ...] = ()

    @property
    def admin(self) -> bool:
        return self.role is Role.ADMIN


def digest(token: str) -> str:
    """What is kept in a token's place. Tokens are random, so a fast hash is enough."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def bearer_token(authorization: str) -> str:
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""
