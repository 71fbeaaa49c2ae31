"""The process that completes one copy, however much of it is there.

It reads its order from stdin, writes a line for each step forward, and ends when stdin closes.
"""

import fcntl
import hashlib
import os
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from tidelane.agent.data.copy_folder import CopyFolder
from tidelane.agent.data.download import download
from tidelane.agent.data.remote import Remote, RemoteFile, check_inside
from tidelane.model.data_orders import CopyOrder, Progress
from tidelane.model.errors import TidelaneError
from tidelane.model.units import format_size

FILES_AT_ONCE = 8
TELL_EVERY_S = 0.5
SPARE_MIB = 512
"""Of the disk, which the agent needs for its records and logs."""


class Fetch:
    def __init__(self, folder: CopyFolder, order: CopyOrder, remote: Remote) -> None:
        self._folder, self._order, self._remote = folder, order, remote
        self._lock = threading.Lock()
        self._arrived: dict[str, int] = {}
        self._done_bytes, self._told_s = 0, 0.0

    def run(self) -> None:
        folder, files = self._folder, self._wanted()
        if folder.complete.exists():
            folder.complete.rename(folder.ledger)
        checked, tags = folder.checked(), {file.name: file.tag for file in files}
        kept = {name: entry for name, entry in checked.items() if tags.get(name) == entry.tag}
        missing = [file for file in files if file.name not in kept]
        self._done_bytes = sum(entry.size for entry in kept.values())
        self._remove_all_but(files, missing)
        self._check_disk(missing)
        folder.ledger.write_bytes(msgspec.json.Encoder().encode_lines(list(kept.values())))
        with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
            list(pool.map(self._bring, missing))
        with folder.ledger.open("rb") as ledger:
            os.fsync(ledger.fileno())
        folder.ledger.rename(folder.complete)

    def _wanted(self) -> list[RemoteFile]:
        order, patterns = self._order, self._order.include or ("*",)
        files = [f for f in self._remote.files() if any(fnmatchcase(f.name, p) for p in patterns)]
        if not files:
            some = "file that its include matches" if order.include else "files"
            raise TidelaneError(f"{order.location}: it has no {some}")
        for file in files:
            check_inside(file.name)
        if (mib := _mib(sum(file.size for file in files))) > order.size_mib:
            raise TidelaneError(
                f"{order.location}: it holds {format_size(mib)}, and the dataset's size is "
                f"{format_size(order.size_mib)}. Raise that"
            )
        return files

    def _remove_all_but(self, files: list[RemoteFile], missing: list[RemoteFile]) -> None:
        """The source may have changed since the last attempt."""
        folder = self._folder
        wanted = {folder.files / file.name for file in files} | set(map(self._partial, missing))
        for top in (folder.files, folder.partial):
            top.mkdir(exist_ok=True)
            for parent, _, names in os.walk(top, topdown=False):
                for path in {Path(parent, name) for name in names} - wanted:
                    path.unlink()
                if parent != str(top) and not os.listdir(parent):
                    os.rmdir(parent)

    def _check_disk(self, missing: list[RemoteFile]) -> None:
        there = sum(path.stat().st_size for path in self._folder.partial.iterdir())
        needed = _mib(sum(file.size for file in missing) - there)
        if needed + SPARE_MIB > (free := shutil.disk_usage(self._folder.path).free >> 20):
            raise TidelaneError(
                f"it needs {format_size(needed)} more, and the cache's disk has "
                f"{format_size(max(free - SPARE_MIB, 0))} to spare"
            )

    def _bring(self, file: RemoteFile) -> None:
        path, partial = self._folder.files / file.name, self._partial(file)
        # A file that was only touched or linked to need not be fetched again.
        if not (path.is_file() and path.stat().st_size == file.size and self._matches(file, path)):
            path.unlink(missing_ok=True)
            download(
                self._remote,
                file,
                partial,
                lambda path: self._matches(file, path) is not False,
                lambda size: self._tell(file, size),
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.chmod(0o444)
            partial.rename(path)
        with self._lock, self._folder.ledger.open("ab") as ledger:
            ledger.write(msgspec.json.encode(self._folder.as_it_is(file.name, file.tag)) + b"\n")

    def _matches(self, file: RemoteFile, path: Path) -> bool | None:
        return self._remote.matches(file, path) if self._order.checksums else None

    def _partial(self, file: RemoteFile) -> Path:
        return self._folder.partial / hashlib.sha256(repr(tuple(file)).encode()).hexdigest()

    def _tell(self, file: RemoteFile, size: int) -> None:
        with self._lock:
            self._done_bytes += size - self._arrived.get(file.name, 0)
            self._arrived[file.name] = size
            if time.monotonic() >= self._told_s + TELL_EVERY_S:
                self._told_s = time.monotonic()
                _say(Progress(self._done_bytes >> 20))


def open_remote(order: CopyOrder) -> Remote:
    extra = "s3" if order.location.startswith("s3:") else "huggingface"
    try:
        if extra == "s3":
            from tidelane.agent.data.s3 import Bucket

            return Bucket(order.location, order.endpoint, order.region, order.credentials)
        from tidelane.agent.data.huggingface import Repository
    except ImportError:
        raise TidelaneError(f'its agent needs "pip install tidelane[{extra}]"') from None
    token = order.credentials.get("HF_TOKEN")
    return Repository(order.location, order.endpoint, order.revision, token)


def _mib(size: int) -> int:
    return -(-size >> 20)


def _say(progress: Progress) -> None:
    os.write(sys.stdout.fileno(), msgspec.json.encode(progress) + b"\n")


def _end_with_the_agent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> int:
    order = msgspec.json.decode(sys.stdin.buffer.readline(), type=CopyOrder)
    threading.Thread(target=_end_with_the_agent, daemon=True).start()
    folder = CopyFolder(Path(sys.argv[1]))
    os.nice(10)
    os.umask(0o022)
    try:
        folder.path.mkdir(exist_ok=True)
        # The fetcher of an agent that has just died may still be writing.
        fcntl.flock(os.open(folder.path, os.O_RDONLY), fcntl.LOCK_EX)
        Fetch(folder, order, open_remote(order)).run()
    except TidelaneError as error:
        _say(Progress(fault=str(error)))
    except OSError as error:
        _say(Progress(fault=f"its cache cannot be written: {error.strerror}"))
    except Exception as error:  # Its message may quote a header, and so a credential.
        _say(Progress(fault=f"{order.location}: the fetch failed with {type(error).__name__}"))
    else:
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(main())
