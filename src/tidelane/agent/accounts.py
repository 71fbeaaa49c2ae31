"""Which Unix user a job runs as."""

import hashlib
import os
import pwd
import stat
from pathlib import Path
from typing import NamedTuple

_STRANGERS = range(1_900_000_000, 2_100_000_000)
"""Above the ids of users, of subordinate ranges and of systemd's containers."""


class UnixAccount(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str | None

    def may_reach(self, path: Path) -> bool:
        """Whether it could get there by itself. A mount would take it past any locked folder."""
        return all(self._may_enter(parent.stat()) for parent in path.resolve().parents)

    def _may_enter(self, folder: os.stat_result) -> bool:
        if folder.st_uid == self.uid:
            return bool(folder.st_mode & stat.S_IXUSR)
        return bool(
            folder.st_mode & (stat.S_IXGRP if folder.st_gid in self.groups else stat.S_IXOTH)
        )


def account_of(owner: str) -> UnixAccount | None:
    """None where the job runs as the agent itself. An owner unknown here gets an id of its own."""
    if os.geteuid() != 0 or owner == "root":
        return None
    try:
        user = pwd.getpwnam(owner)
    except (KeyError, ValueError):
        user = None
    if user is None or user.pw_uid == 0:
        draw = int.from_bytes(hashlib.sha256(owner.encode()).digest()[:8])
        uid = _STRANGERS[draw % len(_STRANGERS)]
        return UnixAccount(owner, uid, uid, (uid,), None)
    groups = tuple(os.getgrouplist(owner, user.pw_gid))
    home = user.pw_dir if os.path.isdir(user.pw_dir) else None
    return UnixAccount(owner, user.pw_uid, user.pw_gid, groups, home)
