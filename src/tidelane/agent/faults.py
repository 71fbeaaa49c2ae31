"""What goes wrong with a task, in words. Shims import this, so it stays light."""

import errno

MAX_LENGTH = 300
DISK_FULL = "its node's disk is full"


def describe(error: Exception, folder: str) -> str:
    """`folder` is the task's own, which is where a write that names no file has failed."""
    if not isinstance(error, OSError):
        return f"its agent failed ({type(error).__name__}: {error})"[:MAX_LENGTH]
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{DISK_FULL} at {error.filename or folder}"[:MAX_LENGTH]
    cause = error.strerror or str(error)
    return f"{str(error.filename)[-MAX_LENGTH:]}: {cause}" if error.filename else cause
