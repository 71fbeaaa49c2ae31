"""The runtime for processes and containers: the agent's side of a shim."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from tidelane.agent import confinement, containers, fabric, process_tree, scratch, shim
from tidelane.agent.accounts import account_of
from tidelane.agent.commands import command_for
from tidelane.agent.runtime import Ending
from tidelane.host.home import write_private
from tidelane.host.listening import LOOPBACK
from tidelane.model.errors import TidelaneError
from tidelane.model.protocol import LOG_TAIL_BYTES, Launch

_ENTERED_FILE = "entered"
_FORKER_PATIENCE_S = 5.0


class Process:
    host = LOOPBACK

    def __init__(self, folder: Path, connection: socket.socket, shim_pid: int) -> None:
        self._folder, self._connection, self._shim_pid = folder, connection, shim_pid

    def pids(self) -> list[int]:
        return process_tree.descendants(self._shim_pid)

    def freeze(self) -> list[int]:
        return process_tree.signal_descendants(self._shim_pid, signal.SIGSTOP)

    def thaw(self) -> None:
        process_tree.signal_descendants(self._shim_pid, signal.SIGCONT)

    def give_notice(self) -> None:
        """Stop it, but begin with SIGURG, which only a script's runner acts on."""
        with suppress(OSError):
            self._connection.send(shim.NOTICE)

    def stop(self) -> None:
        with suppress(OSError):
            self._connection.send(shim.STOP)

    def enter(self, descriptors: list[int]) -> None:
        """Have the shim start one more process in the job, as `exec.begin` describes."""
        socket.send_fds(self._connection, [shim.ENTER], descriptors)

    async def ending(self) -> Ending:
        with self._connection:
            await _receive(self._connection)
        return await _ending(self._folder)


class Container(Process):
    """Its processes are those below its init, which is known once the engine has started it."""

    def __init__(self, folder: Path, connection: socket.socket, shim_pid: int) -> None:
        super().__init__(folder, connection, shim_pid)
        self._init_pid, self._frozen = confinement.guest_of(str(folder)), False
        self._entered = (folder / _ENTERED_FILE).exists()

    def pids(self) -> list[int]:
        return process_tree.descendants(self._init_pid) + self._visitors() if self._init_pid else []

    def freeze(self) -> list[int]:
        self._frozen = True
        return self._signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._frozen = False
        self._signal(signal.SIGCONT)

    def enter(self, descriptors: list[int]) -> None:
        (self._folder / _ENTERED_FILE).touch()
        self._entered = True
        super().enter(descriptors)

    def _signal(self, number: int) -> list[int]:
        if not self._init_pid:
            return []
        return process_tree.signal_descendants(self._init_pid, number) + self._visitors(number)

    def _visitors(self, number: int = 0) -> list[int]:
        """What Podman's `exec` starts is in the container, but not below its init."""
        found: list[int] = []
        if self._entered and (inside := _namespace_of(self._init_pid)):
            own = {self._init_pid, *process_tree.descendants(self._init_pid)}

            def visit(pid: int) -> None:
                if pid not in own and _namespace_of(pid) == inside:
                    process_tree.signal_one(pid, number)
                    found.append(pid)

            process_tree.descendants(self._shim_pid, visit)
        return found

    async def ending(self) -> Ending:
        finding = asyncio.create_task(self._find_init())
        try:
            ending = await super().ending()
        finally:
            finding.cancel()
        if ending.exit_code == containers.ENGINE_FAILED and not (self._init_pid or ending.stopped):
            fault = "its container did not start. Its log says why"
            return Ending(ending.exit_code, launched=False, fault=fault)
        return ending

    async def _find_init(self) -> None:
        if not self._init_pid:
            pid = await containers.init_pid(containers.find_engine(), self._folder)
            write_private(self._folder / confinement.GUEST_FILE, b"%d" % pid)
            self._init_pid = pid
            if self._frozen:
                self.freeze()


class Processes:
    def __init__(self) -> None:
        # The agent's own token must not reach the jobs of other users.
        self.base_env = {k: v for k, v in os.environ.items() if not k.startswith("TIDELANE_")}
        self.base_env["TIDELANE_PYTHON"] = sys.executable
        self._forker: subprocess.Popen[bytes] | None = None
        self._start_forker()

    def prepare(self, folder: Path, launch: Launch) -> None:
        if account := account_of(launch.owner):
            scratch.make_outside(str(folder), account.gid)

    async def start(self, folder: Path, launch: Launch, env: Mapping[str, str]) -> Process | Ending:
        try:
            command = await command_for(folder, launch, {**fabric.for_jobs(), **env}, self.base_env)
            if "removal" in command:
                (folder / confinement.GUEST_FILE).touch()
            shim.reserve_space(str(folder))
            command["log_tail_bytes"] = LOG_TAIL_BYTES
            write_private(folder / shim.COMMAND_FILE, msgspec.json.encode(command))
            connection = self._request_shim(folder)
        except Exception as error:
            await asyncio.to_thread(_clear_up, folder)
            if isinstance(error, TidelaneError | ValueError):
                return Ending(launched=False, fault=str(error))
            raise
        found = await _attach(folder, connection)
        return found or Ending(launched=False, fault="its shim did not start")

    async def adopt(self, folder: Path) -> Process | Ending | None:
        return await _attach(folder, _connect(folder))

    def _request_shim(self, folder: Path) -> socket.socket:
        """Returns a connection to it. The request comes last, so that no error leaves a shim."""
        if self._forker and self._forker.poll() is not None:
            self._start_forker()
        # The socket listens before the shim exists. So for an agent that restarts at any
        # moment, a refused connection proves that no shim is there and that none will come.
        with socket.socket(socket.AF_UNIX) as listener, _socket_path(folder) as path:
            Path(path).unlink(missing_ok=True)
            listener.bind(path)
            listener.listen()
            connection = _connect(folder)
            socket.send_fds(self._requests, [os.fsencode(folder)], [listener.fileno()])
        return connection

    def _start_forker(self) -> None:
        self._requests, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self._forker = subprocess.Popen(
                [sys.executable, "-P", "-m", shim.__name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=self.base_env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )


def _namespace_of(pid: int) -> str:
    with suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/pid")
    return ""


@contextmanager
def _socket_path(folder: Path) -> Iterator[str]:
    """A socket's path may have only 107 bytes, so name it through the folder's descriptor."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/keeper.sock"
    finally:
        os.close(descriptor)


async def _receive(connection: socket.socket) -> bytes:
    try:
        return await asyncio.get_running_loop().sock_recv(connection, 64)
    except OSError:
        return b""


def _connect(folder: Path) -> socket.socket:
    """If nothing listens, the socket reads as closed."""
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    with suppress(OSError), _socket_path(folder) as path:
        connection.connect(path)
    return connection


async def _attach(folder: Path, connection: socket.socket) -> Process | Ending | None:
    if greeting := await _receive(connection):
        kind = Container if (folder / confinement.GUEST_FILE).exists() else Process
        return kind(folder, connection, int(greeting))
    connection.close()
    return await _ending(folder) if (folder / shim.SHIM_FILE).exists() else None


async def _ending(folder: Path) -> Ending:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((folder / shim.EXIT_FILE).read_bytes(), type=Ending)
    # The forker, if it lives, holds the socket until the job's last output is in the log.
    with suppress(OSError), _connect(folder) as connection:
        await asyncio.wait_for(_receive(connection), _FORKER_PATIENCE_S)
    await asyncio.to_thread(shim.kill_orphans, str(folder))
    await asyncio.to_thread(_clear_up, folder)
    return Ending(fault="its shim was killed, or its node restarted")


def _clear_up(folder: Path) -> None:
    confinement.clear_up(str(folder))
    if spent := scratch.spent_part_of(str(folder)):
        scratch.remove(spent)
