"""Whose processes listen on a port of this machine."""

from contextlib import suppress

_LISTENING = "0A"


def users_listening_on(port: int) -> set[int]:
    """From the kernel's tables, which have the listeners before all other sockets."""
    users = set()
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(FileNotFoundError), open(table) as lines:
            next(lines)
            for line in lines:
                _, local, _, state, _, _, _, uid, *_ = line.split()
                if state != _LISTENING:
                    break
                if int(local.rpartition(":")[2], 16) == port:
                    users.add(int(uid))
    return users
