"""Telling the agent of a checkpoint."""

import os


def saved() -> None:
    """Report a checkpoint, so that the scheduler knows how little an eviction would lose."""
    if path := os.environ.get("TIDELANE_SAVED"):
        os.utime(path)
