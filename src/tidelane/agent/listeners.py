"""Whose processes listen on a port of this machine."""

import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

_LISTENING = "0A"


class _Listener(NamedTuple):
    address: str
    """As the kernel writes it: words of 32 bits in hexadecimal."""
    uid: int
    inode: str


def users_listening_on(port: int) -> set[int]:
    return {listener.uid for listener in _listeners_on(port)}


def address_of_listener(port: int, pids: Iterable[int]) -> str | None:
    """Where to connect to reach one of these processes on that port."""
    by_link = {f"socket:[{listener.inode}]": listener for listener in _listeners_on(port)}
    links = (link for pid in pids for link in _open_files(pid)) if by_link else ()
    if not (found := next((by_link[link] for link in links if link in by_link), None)):
        return None
    words = (word for (word,) in struct.iter_unpack(">I", bytes.fromhex(found.address)))
    address = ip_address(b"".join(struct.pack("=I", word) for word in words))
    if address.is_unspecified:
        return "127.0.0.1" if address.version == 4 else "::1"
    return str(address)


def _open_files(pid: int) -> Iterator[str]:
    with suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                yield os.readlink(f"/proc/{pid}/fd/{descriptor}")


def _listeners_on(port: int) -> Iterator[_Listener]:
    """From the kernel's tables, which have the listeners before all other sockets."""
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(FileNotFoundError), open(table) as lines:
            next(lines)
            for line in lines:
                _, local, _, state, _, _, _, uid, _, inode, *_ = line.split()
                if state != _LISTENING:
                    break
                address, _, its_port = local.rpartition(":")
                if int(its_port, 16) == port:
                    yield _Listener(address, int(uid), inode)
