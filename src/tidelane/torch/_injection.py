"""Attaches `tidelane.torch` once a program has imported PyTorch.

An agent puts this file on the job's path as `sitecustomize`, so every Python process of the job
runs it, whatever its version. It must be quick, and must never stop a program from running.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from typing import Any


class _Watch:
    """Sees `import torch` go by, and leaves finding and loading it to the others."""

    _searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_attach(module: Any) -> None:
                load(module)
                if module.__name__ == name:
                    _attach()

            spec.loader.exec_module = load_and_attach
        return spec


def _attach() -> None:
    try:
        # If it is this package that imports PyTorch, then the program is attaching by itself.
        if "tidelane.torch._session" not in sys.modules:
            importlib.import_module("tidelane.torch").attach()
    except Exception as error:
        print(f"tidelane: cannot attach, so it will not offload: {error!r}", file=sys.stderr)


def _run_the_shadowed(folder: str) -> None:
    """The environment may have a `sitecustomize` of its own, which this one hides."""
    from importlib.machinery import PathFinder

    others = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(folder)]
    spec = PathFinder.find_spec(__name__, others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    _folder = os.path.dirname(__file__)
    # Last on the path, so that an installed Tidelane is not hidden by a copy of one part of it.
    sys.path.append(os.path.join(os.path.dirname(_folder), "lib"))
    sys.meta_path.insert(0, _Watch())
    _run_the_shadowed(_folder)
