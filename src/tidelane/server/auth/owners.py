"""The rights with which a job acts for its owner, long after the request that submitted it."""

from collections.abc import Callable

from tidelane.model.errors import Unauthenticated
from tidelane.model.identity import PEOPLE, Identity, Role
from tidelane.model.records import Workload
from tidelane.server.auth.logins import Logins
from tidelane.store.tokens import Token, Tokens


class Owners:
    def __init__(self, tokens: Tokens, logins: Logins) -> None:
        self._tokens, self._logins = tokens, logins

    def of(self, job: Workload) -> Identity:
        """The rights of the submission, less those that the owner's valid tokens no longer give.

        An owner who has none is merely away, since a provider's tokens last for minutes.
        """
        if job.revoked:
            raise Unauthenticated(
                f"the tokens of {job.owner} were revoked after this job was submitted. "
                "Cancel it, and submit it again."
            )
        then = Identity(job.owner, Role.ADMIN if job.by_admin else Role.MEMBER, job.groups)
        known = (*self._revocable(), *self._tokens.vouched.values())
        now = [t.identity for t in known if t.identity.user == job.owner and not t.expired] or [
            then
        ]
        role = min(then.role, max((each.role for each in now), key=PEOPLE.index), key=PEOPLE.index)
        groups = (group for group in job.groups if any(group in each.groups for each in now))
        return Identity(job.owner, role, tuple(groups))

    def left_without_tokens(self, revoked: Callable[[Token], bool]) -> set[str]:
        """The people who would lose the last of theirs."""
        tokens = self._revocable()
        keeping = {token.identity.user for token in tokens if not (revoked(token) or token.expired)}
        return {token.identity.user for token in tokens if revoked(token)} - keeping

    def _revocable(self) -> list[Token]:
        every = (*self._tokens.by_digest.values(), *self._logins.tokens())
        return [token for token in every if token.identity.role in PEOPLE]
