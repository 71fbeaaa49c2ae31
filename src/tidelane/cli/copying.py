"""Copying files to and from a job: through `tar` inside it while it runs, and else its outputs."""

import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import msgspec
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import ClientConnection

from tidelane.cli.running_job import LOST, RunningJob, frame_in
from tidelane.formats.file_archive import (
    END,
    MAX_COPIED_FILES,
    Copied,
    blocks_of,
    entry_for,
    extract,
    walk,
)
from tidelane.model.errors import Refused, TidelaneError, Unavailable
from tidelane.model.shell import Exit, Input, Open, Output
from tidelane.model.states import WorkloadState
from tidelane.model.units import format_size

MAX_COMPLAINT_BYTES = 2000

# Each script answers with one line, and then with tar's stream or by reading one.
_ENTER = """
fail() { printf '%s\\n' "$1" >&2; exit 1; }
enter() {
    folder=$1 top=.
    [ -d "$folder" ] || { top=./${folder##*/}; folder=${folder%/*}/; }
    cd -P "$folder" 2>/dev/null || fail "there is no folder ${folder#./} in its workdir"
    case $(pwd -P)/ in "${workdir%/}"/*) ;; *) fail "$path leads out of its workdir" ;; esac
}
command -v tar >/dev/null || fail "it has no tar, which cp needs"
workdir=$(pwd -P) path=$1
enter "./$path"
"""
_SEND = f"""{_ENTER}
[ -e "$top" ] || fail "there is no $path in its workdir"
[ ! -L "$top" ] || enter "$(readlink -f "$top")"
echo "$(du -sk "$top" 2>/dev/null | cut -f1 | head -n1)"; exec tar -cf - "$top"
"""
_RECEIVE = f"""{_ENTER}
[ "$top" = . ] && echo folder || echo new; exec tar -xof -
"""
_RECEIVE_IN_FOLDER = f"""{_ENTER}
[ "$top" = . ] || mkdir "$top" || exit
enter "$top"; echo folder; exec tar -xof -
"""


def download(job: RunningJob, path: PurePosixPath, target: Path, max_mib: int) -> Copied:
    if path.name and target.is_dir():
        target /= path.name
    if job.view.state is not WorkloadState.RUNNING:
        query = {"path": path, "rank": job.rank}
        chunks = job.server.stream(f"/workloads/{job.view.id}/outputs", query)
        with _progress(None) as advance:
            return extract(_reader(chunks, advance), target, max_mib)
    with job.connect("exec") as socket:
        tar = _Script(socket, job, _SEND, path)
        kibibytes = tar.first_line()
        with _progress(int(kibibytes) << 10 if kibibytes.isdigit() else None) as advance:
            copied = extract(_reader(tar.output(), advance), target, max_mib)
        tar.finish()
        return copied


def upload(
    job: RunningJob, source: Path, path: PurePosixPath, max_mib: int, *, is_folder: bool
) -> Copied:
    """With `is_folder`, `path` is a folder to copy into, and is made if it is missing."""
    try:
        top = source.resolve(strict=True)
        copied = _measure(top, max_mib)
        with job.connect("exec") as socket, _progress(copied.bytes) as advance:
            tar = _Script(socket, job, _RECEIVE_IN_FOLDER if is_folder else _RECEIVE, path)
            own_name = "" if source.name == ".." else source.name
            name = own_name if tar.first_line() == b"folder" else path.name
            for file in walk(top):
                if entry := entry_for(file, str(name / file.relative_to(top))):
                    for block in filter(None, blocks_of(file, entry)):
                        tar.write(block)
                        advance(len(block))
            tar.write(END)
            tar.finish()
    except OSError as error:
        raise Refused(f"cannot read {error.filename or source}: {error.strerror}.") from None
    return copied


def _measure(top: Path, max_mib: int) -> Copied:
    found = Copied()
    for file in walk(top):
        if entry := entry_for(file, file.name):
            found.files, found.bytes = found.files + (not entry.isdir()), found.bytes + entry.size
        else:
            found.skipped.append(os.path.relpath(file, top.parent))
        if found.bytes > max_mib << 20 or found.files > MAX_COPIED_FILES:
            raise Refused(
                f"{top} is above the limit of {format_size(max_mib)} or {MAX_COPIED_FILES} files. "
                "Copy less at a time, or raise --max-size."
            )
    return found


class _Script:
    """A shell script that runs in the job. If it fails, what it said is raised."""

    def __init__(
        self, socket: ClientConnection, job: RunningJob, script: str, path: PurePosixPath
    ) -> None:
        self._socket, self._name = socket, job.view.name
        self._unread, self._complaints, self._exited = b"", b"", False
        with suppress(ConnectionClosed):
            socket.send(msgspec.msgpack.encode(Open(("sh", "-c", script, "cp", str(path)))))

    def first_line(self) -> bytes:
        while b"\n" not in self._unread and not self._exited:
            self._receive()
        line, _, self._unread = self._unread.partition(b"\n")
        return line

    def output(self) -> Iterator[bytes]:
        while self._unread or not self._exited:
            data, self._unread = self._unread, b""
            if data:
                yield data
            else:
                self._receive()

    def write(self, data: bytes) -> None:
        with suppress(ConnectionClosed):
            self._socket.send(msgspec.msgpack.encode(Input(data)))
        with suppress(TimeoutError):  # Complaints that nobody reads would stall it.
            while not self._exited:
                self._receive(0)

    def finish(self) -> None:
        self.write(b"")
        while not self._exited:
            self._receive()

    def _receive(self, timeout_s: float | None = None) -> None:
        try:
            frame = frame_in(self._socket.recv(timeout_s))
        except ConnectionClosed:
            raise Unavailable(LOST) from None
        if isinstance(frame, Exit):
            self._exited = True
            if frame.code:
                said = "; ".join(self._complaints.decode(errors="replace").splitlines())
                raise TidelaneError(frame.error or f"{self._name}: {said or 'tar was ended'}.")
        elif isinstance(frame, Output) and frame.stream == 2:
            self._complaints = (self._complaints + frame.data)[:MAX_COMPLAINT_BYTES]
        elif isinstance(frame, Output):
            self._unread += frame.data


def _reader(chunks: Iterable[bytes], advance: Callable[[int], None]) -> io.BufferedReader:
    source = iter(chunks)

    class Stream(io.RawIOBase):
        rest = memoryview(b"")

        def readable(self) -> bool:
            return True

        def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
            self.rest = self.rest or memoryview(next(source, b""))
            count = min(len(buffer), len(self.rest))
            buffer[:count], self.rest = self.rest[:count], self.rest[count:]
            advance(count)
            return count

    return io.BufferedReader(Stream())


@contextmanager
def _progress(total_bytes: int | None) -> Iterator[Callable[[int], None]]:
    columns = BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn()
    hidden = not sys.stderr.isatty()
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=hidden) as bar:
        task = bar.add_task("", total=total_bytes)
        yield lambda count: bar.advance(task, count)
