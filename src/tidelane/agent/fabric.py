"""The variables by which a node tells its jobs how to use its fast network."""

import os

_LIBRARIES = ("NCCL_", "FI_", "UCX_")
_THEIR_PLACES = ("LD_LIBRARY_PATH", "TIDELANE_CONTAINER_FLAGS")


def for_jobs() -> dict[str, str]:
    """The settings of NCCL, libfabric and UCX. A job's own come first."""
    return {name: value for name, value in os.environ.items() if name.startswith(_LIBRARIES)}


def for_the_agent() -> dict[str, str]:
    """What its service must keep of the environment in which it was installed."""
    return for_jobs() | {name: os.environ[name] for name in _THEIR_PLACES if name in os.environ}
