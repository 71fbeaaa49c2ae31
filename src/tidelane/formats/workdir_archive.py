"""A workdir as one archive. The same files give the same bytes, so a second upload is needless."""

import gzip
import os
import stat
import tarfile
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path, PurePosixPath

from pathspec import GitIgnoreSpec

from tidelane.formats.text import MIB, read_text
from tidelane.model.errors import Problem, Refused, TidelaneError

MAX_BYTES = 100 * MIB
MAX_FILES = 20_000
MAX_DEPTH = 256
MAX_ARCHIVE_BYTES = MAX_BYTES + MAX_FILES * 1024
IGNORE_FILES = (".gitignore", ".tidelaneignore")
_ALWAYS_IGNORED = (".git", "__pycache__")

Rules = list[tuple[Path, GitIgnoreSpec]]


def pack(folder: Path, leaving_out: Path | None = None) -> bytes:
    if not folder.is_dir():
        raise Refused(Problem(f"there is no folder {folder} to upload.", "workdir"))
    try:
        entries, size = [], 0
        for path in _walk(folder, _rules_above(folder), leaving_out):
            if len(parts := path.relative_to(folder).parts) > MAX_DEPTH:
                message = f"{folder / parts[0]} is nested more than {MAX_DEPTH} folders deep."
                raise Refused(Problem(f"{message} List it in .tidelaneignore.", "workdir"))
            entries.append(path)
            size += 0 if path.is_dir() else path.lstat().st_size
            if size > MAX_BYTES or len(entries) > MAX_FILES:
                message = (
                    f"{folder} is above the upload limit of {MAX_BYTES // MIB}MiB or "
                    f"{MAX_FILES} files (reached at {path.relative_to(folder)}). List what the "
                    'job does not need in .tidelaneignore, or write "upload: false".'
                )
                raise Refused(Problem(message, "workdir"))
        packed = BytesIO()
        with (
            gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=3, mtime=0) as stream,
            tarfile.open(fileobj=stream, mode="w") as archive,
        ):
            for path in entries:
                _add(archive, path, str(path.relative_to(folder)))
    except OSError as error:
        message = f"cannot read {error.filename}: {error.strerror}. List it in .tidelaneignore."
        raise Refused(Problem(message, "workdir")) from None
    return packed.getvalue()


def unpack(packed: bytes, target: Path) -> None:
    """Anyone may have made the archive, and root may be unpacking it."""
    target.mkdir(mode=0o700, parents=True)
    links, size = [], 0
    try:
        with tarfile.open(fileobj=BytesIO(packed), mode="r|gz") as archive:
            for count, entry in enumerate(archive, 1):
                name, size = PurePosixPath(entry.name), size + entry.size
                if name.is_absolute() or ".." in name.parts:
                    raise ValueError(f"{entry.name} lies outside it")
                if len(name.parts) > MAX_DEPTH:
                    raise ValueError(f"it is nested more than {MAX_DEPTH} folders deep")
                if size > MAX_BYTES or count > MAX_FILES:
                    raise ValueError("it is above the upload limit")
                (path := target / name).parent.mkdir(parents=True, exist_ok=True)
                if entry.isdir():
                    path.mkdir(exist_ok=True)
                elif entry.issym():
                    links.append((path, entry.linkname))
                elif entry.isreg() and (content := archive.extractfile(entry)):
                    path.write_bytes(content.read())
                    path.chmod(0o755 if entry.mode & stat.S_IXUSR else 0o644)
        # Links come last, and their folders exist already, so nothing is written through one.
        for path, goal in links:
            path.symlink_to(goal)
    except (tarfile.TarError, EOFError, ValueError, OSError) as error:
        raise TidelaneError(f"cannot unpack its workdir: {error}") from None


def _add(archive: tarfile.TarFile, path: Path, name: str) -> None:
    entry, status = tarfile.TarInfo(name), path.lstat()
    entry.mode = 0o755 if status.st_mode & stat.S_IXUSR else 0o644
    if path.is_symlink():
        entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(path)
        archive.addfile(entry)
    elif path.is_dir():
        entry.type = tarfile.DIRTYPE
        archive.addfile(entry)
    else:
        entry.size = len(content := path.read_bytes())
        archive.addfile(entry, BytesIO(content))


def _walk(folder: Path, rules: Rules, leaving_out: Path | None) -> Iterator[Path]:
    rules = rules + _rules_in(folder)
    for path in sorted(folder.iterdir()):
        mode = path.lstat().st_mode
        is_folder = stat.S_ISDIR(mode)
        if path.name in _ALWAYS_IGNORED or path == leaving_out or _ignored(path, is_folder, rules):
            continue
        if is_folder and not os.path.exists(path / "pyvenv.cfg"):
            yield path
            yield from _walk(path, rules, leaving_out)
        elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            yield path


def _ignored(path: Path, is_folder: bool, rules: Rules) -> bool:
    """As in git, the nearest file that speaks of the path decides."""
    for base, spec in reversed(rules):
        verdict = spec.check_file(f"{path.relative_to(base)}{'/' * is_folder}").include
        if verdict is not None:
            return verdict
    return False


def _rules_in(folder: Path) -> Rules:
    rules = []
    for path in (folder / name for name in IGNORE_FILES if (folder / name).is_file()):
        try:
            rules.append((folder, GitIgnoreSpec.from_lines(read_text(path, MIB).splitlines())))
        except ValueError as error:
            raise Refused(Problem(f"{error}. Correct it.", place=str(path))) from None
    return rules


def _rules_above(folder: Path) -> Rules:
    """Those of the repository that the folder is part of."""
    above: list[Path] = []
    for parent in (folder, *folder.parents):
        if parent != folder:
            above.insert(0, parent)
        if os.path.exists(parent / ".git"):
            return [rule for each in above for rule in _rules_in(each)]
    return []
