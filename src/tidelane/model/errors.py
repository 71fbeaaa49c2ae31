"""The two ways a request goes wrong: the input is refused, or something else fails."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches


class TidelaneError(Exception):
    """A failure whose message is fit to show a user as it is."""


@dataclass(frozen=True)
class Problem:
    """One thing wrong with an input: where, why, and the way out."""

    message: str
    field: str = ""
    document: int | None = None
    """Which spec of a request it concerns, counted from 0."""
    place: str = ""
    """A file and line, where the input came from a file."""

    def __str__(self) -> str:
        return ": ".join(part for part in (self.place, self.field, self.message) if part)


class Refused(TidelaneError):
    """The input is wrong, and nothing of it was applied."""

    def __init__(self, *problems: Problem | str) -> None:
        self.problems = tuple(Problem(p) if isinstance(p, str) else p for p in problems)
        super().__init__("\n".join(map(str, self.problems)))


class NotFound(TidelaneError):
    """A name matches nothing."""


class Unauthenticated(TidelaneError):
    """The request carries no valid token."""


class Forbidden(TidelaneError):
    """The caller is known, and may not do this."""


class Unavailable(TidelaneError):
    """The server cannot be reached, or cannot take the request just now."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else lists them."""
    known = sorted(choices)
    if near := get_close_matches(word.lower(), known, n=1):
        return f'Did you mean "{near[0]}"?'
    return f"Choose from: {', '.join(known)}." if known else "There is none yet."
