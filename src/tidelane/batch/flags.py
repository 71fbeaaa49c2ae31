"""Command lines as GNU getopt reads them. Python's has no optional values before 3.14."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import NamedTuple


class Flag(NamedTuple):
    name: str
    letter: str
    value: str
    """`=` if it needs one, `?` if one may be attached, else empty."""


def flags(text: str) -> dict[str, Flag]:
    """Read a table written like `nodes,N= exclusive? quiet,Q`."""
    table = {}
    for word in text.split():
        names = word.rstrip("=?")
        name, _, letter = names.partition(",")
        table[name] = Flag(name, letter, word[len(names) :])
    return table


def read_flags(
    words: Sequence[str], table: dict[str, Flag]
) -> tuple[list[tuple[str, str, int]], list[str]]:
    """Each option's name, value and place among the words; and the words after the options.

    Raises `BadFlag`.
    """
    letters = {flag.letter: flag for flag in table.values()}
    found, at = [], 0
    while at < len(words) and words[at].startswith("-") and words[at] not in ("-", "--"):
        word, place = words[at], at
        at += 1
        given: list[tuple[Flag, str | None]] = []
        if word.startswith("--"):
            start, equals, attached = word[2:].partition("=")
            given.append((table[_completed(start, table, place)], attached if equals else None))
        else:
            for end, letter in enumerate(word[1:], 2):
                if letter not in letters:
                    raise BadFlag(place, f"there is no option -{letter}. Remove it.")
                given.append(
                    (letters[letter], word[end:] or None if letters[letter].value else None)
                )
                if letters[letter].value:
                    break
        for flag, value in given:
            if value is not None and not flag.value:
                raise BadFlag(place, f"--{flag.name} takes no value. Remove the value.")
            if value is None and flag.value == "=":
                if at == len(words):
                    raise BadFlag(place, f"--{flag.name} needs a value. Add one.")
                value, at = words[at], at + 1
            found.append((flag.name, value or "", place))
    return found, list(words[at + 1 if list(words[at : at + 1]) == ["--"] else at :])


class BadFlag(ValueError):
    def __init__(self, place: int, message: str) -> None:
        super().__init__(message)
        self.place = place


def _completed(start: str, names: Iterable[str], place: int) -> str:
    choices = [name for name in names if name.startswith(start)]
    if start in choices or len(choices) == 1:
        return min(choices)
    if choices:
        raise BadFlag(place, f"--{start} could be --{' or --'.join(choices[:8])}. Spell it out.")
    near = get_close_matches(start[:40], list(names), n=1)
    hint = f"Did you mean --{near[0]}?" if near else "Remove it."
    raise BadFlag(place, f"there is no option --{start[:40]}. {hint}")
