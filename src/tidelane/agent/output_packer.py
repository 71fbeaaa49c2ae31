"""Writes a job's `outputs` to standard output as a tar stream, and what it left out to its log.

It is a process of its own, so that it can read with the rights of the job's owner.
"""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from tidelane.formats.file_archive import END, blocks_of, entry_for, walk
from tidelane.model.units import format_size

MAX_FILES = 20_000
MAX_REMARKS = 20


def pack(patterns: Sequence[str], max_bytes: int) -> Iterator[bytes]:
    """From the current folder, in the order given. A file that does not fit is passed over."""
    kept: set[Path] = set()
    missed: list[str] = []
    room = max_bytes - len(END)
    for path in _paths(patterns, missed):
        if path in kept:
            continue
        if len(kept) == MAX_FILES:
            missed.insert(0, f"{path} and all after it: outputs may have {MAX_FILES} files")
            break
        try:
            if not (entry := entry_for(path, str(path))):
                continue
            if os.path.isabs(entry.linkname):
                entry.linkname = _portable_goal(path)
            if (size := len(entry.tobuf()) + entry.size + -entry.size % 512) > room:
                missed.append(f"{path}: outputs may hold {format_size(max_bytes >> 20)} in all")
                continue
            header = next(blocks := blocks_of(path, entry))
        except OSError as error:
            missed.append(f"{path}: {error.strerror}")
            continue
        kept.add(path)
        room -= size
        yield header
        yield from blocks
    yield END
    if len(missed) > MAX_REMARKS:
        missed[MAX_REMARKS:] = [f"{len(missed) - MAX_REMARKS} more"]
    for remark in missed:
        print(f"tidelane: outputs: not kept: {remark}", file=sys.stderr)


def _paths(patterns: Sequence[str], missed: list[str]) -> Iterator[Path]:
    """Each after the folders above it."""
    workdir = Path.cwd()
    yield Path()
    for pattern in patterns:
        if not (found := _matches(pattern)):
            missed.append(f"{pattern}: the job made no such file")
        for match in found:
            # The link that is named, such as "latest", stands for what it leads to.
            if not (real := Path(os.path.realpath(match))).is_relative_to(workdir):
                missed.append(f"{match}: it is a link out of the workdir")
                continue
            for top in (real.relative_to(workdir), *_links_on(match)):
                yield from reversed(top.parents)
                try:
                    yield from walk(top)
                except OSError as error:
                    missed.append(f"the rest of {top}: {error.filename}: {error.strerror}")


def _matches(pattern: str) -> list[Path]:
    """Not by `glob.glob`, whose "**" follows links, into a data set or in circles."""
    if os.path.lexists(pattern):  # A file may have brackets in its name.
        return [Path(pattern)]
    # pathlib refuses two stars inside a name, which a shell reads as one.
    parts = (part if part == "**" else re.sub(r"\*+", "*", part) for part in pattern.split("/"))
    return sorted(Path().glob("/".join(parts)))


def _portable_goal(link: Path) -> str:
    """The workdir's own path means nothing in a copy, so a link into it becomes relative."""
    goal = Path(os.path.realpath(link))
    inside = goal.is_relative_to(Path.cwd())
    return os.path.relpath(goal, link.parent) if inside else os.readlink(link)


def _links_on(path: Path) -> list[Path]:
    """The first link on the way to it, so that the copy has it under the name that was given."""
    return [step for step in (*reversed(path.parents), path) if step.is_symlink()][:1]


def main() -> None:
    job = json.load(sys.stdin)
    os.nice(10)
    if user := job["user"]:
        os.setgroups(user["groups"])
        os.setgid(user["gid"])
        os.setuid(user["uid"])
    if not (open_to_it := [path for path in job["workdirs"] if os.access(path, os.X_OK)]):
        sys.exit(f"tidelane: outputs: cannot enter {job['workdirs'][0]}")
    os.chdir(open_to_it[0])
    sys.stdout.buffer.writelines(pack(job["patterns"], int(sys.argv[1])))


if __name__ == "__main__":
    main()
