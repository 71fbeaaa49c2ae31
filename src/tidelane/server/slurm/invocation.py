"""One run of a command: what its user typed, and what it prints."""

import asyncio
import pwd
import re
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import tzinfo
from functools import cached_property
from itertools import takewhile
from typing import TypeVar

from tidelane.batch.flags import BadFlag, Flag, flags, read_flags
from tidelane.model.errors import Forbidden, Refused
from tidelane.model.identity import Identity, Role
from tidelane.model.specs.queue import QueueSpec
from tidelane.policy.slurm_names import QueueMap
from tidelane.server.context import Context

In = TypeVar("In")
Out = TypeVar("Out")

MAX_OUTPUT_BYTES = 64 << 20
SLICE_S = 0.005
CLUSTER_NAME = "tidelane"
SLURM_VERSION = "22.05.8"
"""The release whose output these commands are compared with."""

_COMMON = flags("help usage version,V")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Exit(Exception):
    """Ends the command. Its lines have been printed."""

    def __init__(self, code: int) -> None:
        self.code = code


class Options(dict[str, str]):
    """The last value of each option."""

    def __init__(self, given: list[tuple[str, str]]) -> None:
        super().__init__(given)
        self._given = given

    def listed(self, *names: str) -> list[str]:
        """The values of an option that takes a list and may be repeated."""
        values = (value for name, value in self._given if name in names)
        return [part for value in values for part in value.split(",") if part]


@dataclass(kw_only=True)
class Invocation:
    server: Context
    caller: Identity
    command: str
    words: list[str]
    env: Mapping[str, str]
    cwd: str
    zone: tzinfo
    unix_user: str
    key: str
    """The same if the client sends it again."""
    script: bytes | None
    """Sent once `follow_up` has asked for it."""

    now_ns: int = field(default_factory=time.time_ns)
    output: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    changes: bool = False
    """Whether it set out to change something, so that the audit log is told of a refusal."""
    follow_up: str = ""
    """What the client is to do next, as `tidelane.batch.remote` reads it."""

    @cached_property
    def queues(self) -> QueueMap:
        return QueueMap(self.server.state.declared(QueueSpec))

    def options(self, table: dict[str, Flag]) -> tuple[Options, list[str]]:
        """Its options and its other words, in any order. Answers `--help` and `--version`."""
        given, operands, rest = [], list[str](), self.words
        while rest:
            try:
                found, rest = read_flags(rest, table | _COMMON)
            except BadFlag as bad:
                raise Refused(f"{bad} {self.command} --help lists the supported options.") from None
            given += [(name, value) for name, value, _ in found]
            plain = rest[:1] + list(takewhile(lambda word: not word.startswith("-"), rest[1:]))
            operands, rest = operands + plain, rest[len(plain) :]
        options = Options(given)
        self.answer_help(options, table)
        if unknown := set(options.listed("clusters", "cluster")) - {"all", CLUSTER_NAME}:
            raise Refused(f'--clusters: there is no "{min(unknown)}". This one is {CLUSTER_NAME}.')
        return options, operands

    def answer_help(self, options: Mapping[str, str], table: dict[str, Flag]) -> None:
        if "version" in options:
            self.output.append(f"slurm {SLURM_VERSION}")
        elif "help" in options or "usage" in options:
            self.output.append(f"Usage: {self.command} [OPTIONS], on Tidelane. It supports:")
            self.output += sorted(map(_described, table.values()), key=lambda line: line[6:])
        else:
            return
        raise Exit(0)

    async def print_each(self, lines_of: Callable[[In], list[str]], rows: Iterable[In]) -> None:
        room = MAX_OUTPUT_BYTES

        def add(row: In) -> None:
            nonlocal room
            self.output += (lines := lines_of(row))
            if (room := room - sum(map(len, lines))) < 0:
                self.output.clear()
                limit = f"{MAX_OUTPUT_BYTES >> 20}MiB"
                raise Refused(f"the output is above the limit of {limit}. Ask for less.")

        await in_slices(add, rows)

    def users(self, names: list[str]) -> set[str]:
        """Tools pass `$USER`, which need not be the caller's name in Tidelane."""
        return {self.caller.user if name == self.unix_user else name for name in names}

    def uid_of(self, user: str) -> str:
        """On the server's machine. A user without an account there keeps their name."""
        try:
            return str(pwd.getpwnam(user).pw_uid)
        except (KeyError, ValueError):
            return user

    def check_may_change(self) -> None:
        self.changes = True
        if self.caller.role is Role.VIEWER:
            raise Forbidden("this needs the role member, and yours is viewer.")

    def fail(self, line: str) -> Exit:
        """For the errors whose exact words tools look for."""
        self.errors.append(line)
        return Exit(1)


async def in_slices(work: Callable[[In], Out], items: Iterable[In]) -> list[Out]:
    """The scheduler shares this thread."""
    done, until_s = [], time.monotonic() + SLICE_S
    for item in items:
        done.append(work(item))
        if time.monotonic() > until_s:
            await asyncio.sleep(0)
            until_s = time.monotonic() + SLICE_S
    return done


def printable(line: str) -> str:
    """Users' text can neither begin a line of its own nor steer the terminal."""
    if line.isprintable():
        return line
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), line)


def _described(flag: Flag) -> str:
    value = {"=": "=VALUE", "?": "[=VALUE]", "": ""}[flag.value]
    return f"  {f'-{flag.letter},' if flag.letter else '':3} --{flag.name}{value}"
