"""Sockets inside a pod's network namespace, and the rule that diverts a port to one of them."""

import asyncio
import ctypes
import ipaddress
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

_CLONE_NEWNET = 0x40000000
_ESTABLISHED, _LISTEN = "01", "0A"
# The kernel skips `tproxy` while nothing listens on its port. So callers reach the pod's own
# server whenever the agent is away, and nobody has to take the rule out.
_RULES = """\
add table inet tidelane
flush table inet tidelane
add chain inet tidelane intercept {{ type filter hook prerouting priority mangle; }}
add rule inet tidelane intercept iif != lo tcp dport {port} tproxy to :{to}
"""
_libc = ctypes.CDLL(None, use_errno=True)


class ListeningPort(NamedTuple):
    pid: int
    """Of a process in its network namespace."""
    host: str
    """Where it is reached from inside that namespace, as written in a URL."""
    callers: frozenset[int]
    """The inodes of its connections from other hosts."""
    listeners: frozenset[int]
    """The inodes of the listening sockets, which tell a server from its restart."""


def find_listening(pids: Iterable[int], port: int) -> ListeningPort | None:
    """Several pods of a gang may share the node, and each has a namespace of its own."""
    by_namespace: dict[int, int] = {}
    for pid in pids:
        with suppress(OSError):
            by_namespace.setdefault(_namespace_of(pid), pid)
    for pid in by_namespace.values():
        rows = [row for row in _tcp_sockets(pid) if row[1].endswith(f":{port:04X}")]
        if listeners := [row for row in rows if row[3] == _LISTEN]:
            remote = (r for r in rows if r[3] == _ESTABLISHED and r[1][:-5] != r[2][:-5])
            return ListeningPort(pid, _host(listeners[0][1]), _inodes(remote), _inodes(listeners))
    return None


def _inodes(rows: Iterable[list[str]]) -> frozenset[int]:
    return frozenset(int(row[9]) for row in rows)


class PodNetwork:
    """It needs the capabilities SYS_ADMIN and NET_ADMIN, and `nft`."""

    def __init__(self) -> None:
        self._own = os.open("/proc/self/ns/net", os.O_RDONLY)
        self._pods = -1
        self._diverting = threading.Lock()
        """`divert` runs in a thread, which needs the descriptors to get back out."""

    def open(self, pid: int) -> None:
        """Again whenever the kubelet has made the pod a new sandbox."""
        descriptor = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
        if os.fstat(descriptor).st_ino == os.fstat(self._own).st_ino:
            os.close(descriptor)
            raise OSError("it has no network of its own")
        if self._pods >= 0:
            os.close(self._pods)
        self._pods = descriptor

    def close(self) -> None:
        with self._diverting:
            for descriptor in {self._own, self._pods} - {-1}:
                os.close(descriptor)
            self._own = self._pods = -1

    def new_socket(self, family: int) -> socket.socket:
        with self._inside():
            return socket.socket(family)

    async def dial(self, host: str, port: int) -> socket.socket:
        sock = self.new_socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        try:
            sock.setblocking(False)
            await asyncio.get_running_loop().sock_connect(sock, (host, port))
        except BaseException:
            sock.close()
            raise
        return sock

    def divert(self, port: int) -> socket.socket:
        """A listener that gets the new connections which other hosts make to the port."""
        with self._diverting, self._inside():
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            listener = socket.create_server(("", 0), family=family, dualstack_ipv6=both)
            try:
                listener.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
                rules = _RULES.format(port=port, to=listener.getsockname()[1])
                done = subprocess.run(
                    ["nft", "-f-"], input=rules, capture_output=True, text=True, check=False
                )
                if done.returncode:
                    raise OSError("nft: " + done.stderr.partition("\n")[0])
            except OSError:
                listener.close()
                raise
        return listener

    @contextmanager
    def _inside(self) -> Iterator[None]:
        """It moves only this thread. A socket stays in the namespace that it was made in."""
        _enter(self._pods)
        try:
            yield
        finally:
            _enter(self._own)


def _enter(namespace: int) -> None:
    if _libc.setns(namespace, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), f"setns: {os.strerror(ctypes.get_errno())}")


def _namespace_of(pid: int) -> int:
    return os.stat(f"/proc/{pid}/ns/net").st_ino


def _tcp_sockets(pid: int) -> Iterator[list[str]]:
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            yield from map(str.split, Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:])


def _host(written: str) -> str:
    """The kernel writes an address as 32-bit words in the machine's byte order."""
    words = (int(written[at : at + 8], 16) for at in range(0, written.index(":"), 8))
    address = ipaddress.ip_address(b"".join(word.to_bytes(4, sys.byteorder) for word in words))
    if address.version == 4:
        return "127.0.0.1" if address.is_unspecified else str(address)
    return "[::1]" if address.is_unspecified else f"[{address}]"
