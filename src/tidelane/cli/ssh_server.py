"""The SSH server that `ssh` starts as its ProxyCommand, on the user's own machine.

Each session becomes an `exec` and each forwarded port a `port-forward`. So a job needs no sshd,
no account and no key, a session has the job's variables, and the user's token is the only secret.
"""

import asyncio
import os
import socket
import threading
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from typing import Any

import asyncssh

from tidelane.cli.forwarding import JobStream
from tidelane.cli.running_job import RunningJob
from tidelane.model.errors import TidelaneError
from tidelane.model.shell import Exit, Frame, Input, Open, Output, Resize

SSH_FAILED = 255
_RUN = 'command -v bash >/dev/null && exec bash -c "$0" || exec sh -c "$0"'
_SFTP = """
fail() { echo "tidelane: $1. Use \\"tidelane cp\\" or rsync." >&2; exit 127; }
id -un >/dev/null 2>&1 || fail "sftp-server needs an account, and the job's user has none there"
for folder in /usr/lib/openssh /usr/libexec/openssh /usr/lib/ssh /usr/libexec; do
    [ -x $folder/sftp-server ] && exec $folder/sftp-server
done
fail "the job has no sftp-server"
"""
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


async def serve_on_standard_streams(job: RunningJob) -> None:
    ours, theirs = socket.socketpair()
    threading.Thread(target=_copy_input, args=(theirs,), daemon=True).start()
    output = asyncio.create_task(asyncio.to_thread(_copy_output, theirs))
    with suppress(asyncssh.Error, OSError):
        connection = await asyncssh.run_server(
            ours,
            server_factory=lambda: _Server(job),
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            encoding=None,
            line_editor=False,
            agent_forwarding=False,
            gss_host=None,
        )
        await connection.wait_closed()
    await output


def _copy_input(server: socket.socket) -> None:
    with suppress(OSError):
        while data := os.read(0, 1 << 16):
            server.sendall(data)
    with suppress(OSError):
        server.shutdown(socket.SHUT_RDWR)


def _copy_output(server: socket.socket) -> None:
    with suppress(OSError), open(1, "wb", closefd=False) as output:
        while data := server.recv(1 << 16):
            output.write(data)
            output.flush()


class _Server(asyncssh.SSHServer):
    def __init__(self, job: RunningJob) -> None:
        self._job = job

    def begin_auth(self, username: str) -> bool:
        return False

    def session_requested(self) -> "_Shell":
        return _Shell(self._job)

    def connection_requested(
        self, dest_host: str, dest_port: int, orig_host: str, orig_port: int
    ) -> Awaitable["_Tunnel"]:
        if dest_host not in _LOOPBACK:
            cause = "only the job's own ports are forwarded. Ask for localhost"
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED, cause)
        return self._tunnel(dest_port)

    async def _tunnel(self, port: int) -> "_Tunnel":
        try:
            return _Tunnel(await JobStream.to_port(self._job, port))
        except TidelaneError as error:
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, str(error)) from None


class _Channel:
    """asyncssh's callbacks as `read` and `write`, with back-pressure both ways."""

    def __init__(self) -> None:
        self._frames: asyncio.Queue[Frame] = asyncio.Queue()
        self._writable = asyncio.Event()
        self._writable.set()
        self._task: asyncio.Task[None] | None = None

    def connection_made(self, chan: Any) -> None:
        self._channel = chan

    def session_started(self) -> None:
        self._task = asyncio.create_task(self._run())

    def connection_lost(self, exc: Exception | None) -> None:
        if self._task:
            self._task.cancel()

    def data_received(self, data: bytes, datatype: int | None) -> None:
        self._frames.put_nowait(Input(data))
        self._channel.pause_reading()

    def eof_received(self) -> bool:
        self._frames.put_nowait(Input(b""))
        return True

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    async def _run(self) -> None:
        raise NotImplementedError

    async def _read(self) -> Frame:
        if self._frames.empty():
            self._channel.resume_reading()
        return await self._frames.get()

    async def _write(self, output: Output) -> None:
        with suppress(BrokenPipeError):
            kind = asyncssh.EXTENDED_DATA_STDERR if output.stream == 2 else None
            self._channel.write(output.data, kind)
        await self._writable.wait()


class _Tunnel(_Channel, asyncssh.SSHTCPSession[bytes]):
    def __init__(self, stream: JobStream) -> None:
        super().__init__()
        self._stream = stream

    async def _run(self) -> None:
        await self._stream.relay(self._read, self._write)
        self._channel.close()


class _Shell(_Channel, asyncssh.SSHServerSession[bytes]):
    def __init__(self, job: RunningJob) -> None:
        super().__init__()
        self._job, self._size = job, Open().size
        self._command: tuple[str, ...] = ()
        self._terminal: str | None = None

    def pty_requested(
        self, term_type: str, term_size: tuple[int, int, int, int], term_modes: Mapping[int, int]
    ) -> bool:
        self._terminal, self._size = term_type or "xterm", Resize(term_size[1], term_size[0])
        return True

    def terminal_size_changed(self, width: int, height: int, pixwidth: int, pixheight: int) -> None:
        self._frames.put_nowait(Resize(height, width))

    def shell_requested(self) -> bool:
        return True

    def exec_requested(self, command: str) -> bool:
        self._command = ("/bin/sh", "-c", _RUN, command)
        return True

    def subsystem_requested(self, subsystem: str) -> bool:
        self._command = ("/bin/sh", "-c", _SFTP)
        return subsystem == "sftp"

    async def _run(self) -> None:
        try:
            stream = await JobStream.open(self._job, "exec")
            await stream.send(Open(self._command, self._terminal, self._size))
            ending = await stream.relay(self._read, self._write)
        except TidelaneError as error:
            ending = Exit(1, str(error))
        if ending.error:
            await self._write(Output(f"tidelane: {ending.error}\r\n".encode(), 2))
        self._channel.exit(SSH_FAILED if ending.error else ending.code)
