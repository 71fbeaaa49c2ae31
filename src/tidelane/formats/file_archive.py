"""A job's files as a tar stream, for `outputs` and `cp`. No path in one can leave its folder."""

import os
import shutil
import stat
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO

from tidelane.model.errors import TidelaneError
from tidelane.model.units import format_size

CHUNK_BYTES = 1 << 18
END = bytes(2 * tarfile.BLOCKSIZE)
MAX_COPIED_FILES = 1_000_000
MAX_LINKS_FOLLOWED = 40


def walk(top: Path) -> Iterator[Path]:
    """It and all below it, folders first. A link is not followed."""
    waiting = [top]
    while waiting:
        yield (path := waiting.pop())
        if path.is_dir() and not path.is_symlink():
            waiting += sorted(path.iterdir(), reverse=True)


def entry_for(path: Path, name: str) -> tarfile.TarInfo | None:
    """None for a socket, a pipe or a device."""
    entry, status = tarfile.TarInfo(name), path.lstat()
    entry.mode, entry.mtime = status.st_mode & 0o777, int(status.st_mtime)
    if stat.S_ISLNK(status.st_mode):
        entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(path)
    elif stat.S_ISDIR(status.st_mode):
        entry.type = tarfile.DIRTYPE
    elif stat.S_ISREG(status.st_mode):
        entry.size = status.st_size
    else:
        return None
    return entry


def blocks_of(path: Path, entry: tarfile.TarInfo) -> Iterator[bytes]:
    """One entry of an archive. A file that cannot be opened raises before anything is given."""
    if not entry.isreg():
        yield entry.tobuf()
        return
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        yield entry.tobuf()
        left = entry.size
        while left:
            if not (data := file.read(min(left, CHUNK_BYTES))):
                raise TidelaneError(f"{path} became shorter while it was read.")
            left -= len(data)
            yield data
    yield bytes(-entry.size % tarfile.BLOCKSIZE)


def spans_below(archive: Path, top: PurePosixPath) -> list[range]:
    """Where the entries of a file, or of a folder and its contents, lie in an archive."""
    with tarfile.open(archive, "r:") as entries:
        top = _resolved(top, {PurePosixPath(e.name): e.linkname for e in entries if e.issym()})
        return [
            range(entry.offset, entry.offset_data + entry.size + -entry.size % tarfile.BLOCKSIZE)
            for entry in entries
            if PurePosixPath(entry.name).is_relative_to(top)
        ]


def _resolved(path: PurePosixPath, links: Mapping[PurePosixPath, str]) -> PurePosixPath:
    """Where a path leads by an archive's own links. No file system is asked."""
    for _ in range(MAX_LINKS_FOLLOWED):
        if not (link := next((step for step in (path, *path.parents) if step in links), None)):
            break
        path = PurePosixPath(os.path.normpath(link.parent / links[link] / path.relative_to(link)))
    return path


@dataclass
class Copied:
    files: int = 0
    bytes: int = 0
    skipped: list[str] = field(default_factory=list)
    """Links that lead out of the copy, and what is neither a file nor a folder."""


def extract(stream: IO[bytes], target: Path, max_mib: int) -> Copied:
    """The first entry becomes `target`, and the others must lie below that entry."""
    copied, top, target = Copied(), None, target.resolve()
    try:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=CHUNK_BYTES) as archive:
            for count, entry in enumerate(iter(archive.next, None), 1):
                archive.members.clear()  # type: ignore[attr-defined]  # Or it keeps every header.
                top = PurePosixPath(entry.name) if top is None else top
                path = _place(entry.name, top, target)
                copied.bytes += entry.size
                if copied.bytes > max_mib << 20 or count > MAX_COPIED_FILES:
                    raise TidelaneError(
                        f"the copy is above the limit of {format_size(max_mib)} or "
                        f"{MAX_COPIED_FILES} files (reached at {entry.name}). "
                        "Copy less at a time, or raise --max-size."
                    )
                if entry.isdir():
                    _place(f"{entry.name}/-", top, target).parent.mkdir(exist_ok=True)
                    continue
                if entry.isreg() and (content := archive.extractfile(entry)):
                    _write(path, content, entry)
                elif (
                    entry.islnk()
                    and not (first := _place(entry.linkname, top, target)).is_symlink()
                ):
                    copied.bytes += first.stat().st_size
                    with first.open("rb") as content:
                        _write(path, content, entry)
                elif entry.issym() and _stays_inside(path, entry.linkname, target):
                    path.unlink(missing_ok=True)
                    path.symlink_to(entry.linkname)
                else:
                    copied.skipped.append(os.path.normpath(entry.name))
                    continue
                copied.files += 1
    except tarfile.TarError as error:
        raise TidelaneError(f"the files arrived damaged ({error}). Copy them again.") from None
    except OSError as error:
        raise TidelaneError(f"cannot write {error.filename or target}: {error.strerror}.") from None
    return copied


def _place(name: str, top: PurePosixPath, target: Path) -> Path:
    given = PurePosixPath(name)
    if not given.is_absolute() and ".." not in given.parts and given.is_relative_to(top):
        path = target / given.relative_to(top)
        if path == target:
            return path
        if (folder := Path(os.path.realpath(path.parent))).is_relative_to(target):
            return folder / path.name
    raise TidelaneError(f"{name} would be written outside {target}, so the copy was stopped.")


def _stays_inside(link: Path, goal: str, target: Path) -> bool:
    """It may climb only at first: after a name, which may be a link, ".." could lead anywhere."""
    parts = PurePosixPath(goal).parts
    climbs = parts.count("..")
    if link == target or goal.startswith("/") or ".." in parts[climbs:]:
        return False
    return climbs < len(link.relative_to(target).parts)


def _write(path: Path, content: IO[bytes], entry: tarfile.TarInfo) -> None:
    """A copy that is cut short leaves the file as it was."""
    draft = path.with_name(f".tidelane-{os.urandom(6).hex()}")
    try:
        with open(
            os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, entry.mode & 0o777 | 0o600), "wb"
        ) as file:
            shutil.copyfileobj(content, file, CHUNK_BYTES)
        os.utime(draft, (entry.mtime, entry.mtime))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
