"""Tidelane lends idle inference GPUs to training, and takes them back without losing work.

The names in `__all__` and in `tidelane.torch` are public. Every other module is internal.
"""

TYPE_CHECKING = False  # Importing `typing` would add half to the time that `squeue` takes.
if TYPE_CHECKING:
    from tidelane.client.api import Client
    from tidelane.model.errors import NotFound, Refused, TidelaneError

__all__ = ["Client", "NotFound", "Refused", "TidelaneError", "__version__"]
__version__ = "0.1.0"

# Resolved on first use, so that `tidelane.torch` imports none of Tidelane's dependencies.
_HOMES = {
    "Client": "tidelane.client.api",
    "NotFound": "tidelane.model.errors",
    "Refused": "tidelane.model.errors",
    "TidelaneError": "tidelane.model.errors",
}


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name not in _HOMES:
        raise AttributeError(f"module 'tidelane' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
