"""Hooks `tidelane.torch` into PyTorch, trainers and launchers, as a program imports them.

Every Python process of a job runs this, through `_sitecustomize`. It must be quick, and must never
stop a program from running.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would double the time that Python takes to start.
if TYPE_CHECKING:
    from typing import Any

_FOLDER = os.path.dirname(__file__)
_HOOKS = {
    "offload": {"torch": "attach"},
    "trainers": {
        "transformers.trainer": "_huggingface.install",
        "lightning.pytorch.trainer.trainer": "_lightning.install",
        "pytorch_lightning.trainer.trainer": "_lightning.install",
    },
    "torchrun": {"torch.utils.data._utils.signal_handling": "_launchers.shield_loader_workers"},
    "gang": {
        "accelerate.commands.launch": "_launchers.join_accelerate",
        "deepspeed.launcher.runner": "_launchers.join_deepspeed",
        "lightning.pytorch.trainer.trainer": "_launchers.join_lightning",
        "pytorch_lightning.trainer.trainer": "_launchers.join_lightning",
    },
}
"""By group, the function of this package that is called with each module once that is imported."""


class _Watch:
    """Sees imports go by, and leaves finding and loading them to the others."""

    def __init__(self, groups: list[str]) -> None:
        self._hooks: dict[str, list[str]] = {}
        self._searching: set[str] = set()
        for group in groups:
            for name, hook in _HOOKS[group].items():
                self._hooks.setdefault(name, []).append(hook)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._hooks or name in self._searching:
            return None
        import importlib.util

        self._searching.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_hook(module: Any) -> None:
                if module.__name__ == "torch" and os.environ.get("TIDELANE_OFFLOAD") == "vmm":
                    _call("_memory_saver_library.load", name, os.path.dirname(module.__file__))
                load(module)
                for hook in self._hooks[name] if module.__name__ == name else ():
                    _call(hook, name, module)

            spec.loader.exec_module = load_and_hook
        return spec


def _call(hook: str, name: str, argument: Any) -> None:
    import importlib

    _offer_package()
    source, _, function = hook.rpartition(".")
    try:
        if source:
            getattr(importlib.import_module(f"tidelane.torch.{source}"), function)(argument)
        # If it is this package that imports PyTorch, then the program is attaching by itself.
        elif "tidelane.torch._session" not in sys.modules:
            importlib.import_module("tidelane.torch").attach()
    except Exception as error:
        effect = "offload" if name == "torch" else "resume or join a gang by itself"
        print(f"tidelane: cannot attach, so it will not {effect}: {error!r}", file=sys.stderr)


def _offer_package() -> None:
    """Last on the path, so that an installed Tidelane is not hidden by a copy of one part of it."""
    lib = os.path.join(os.path.dirname(_FOLDER), "lib", "tidelane.zip")
    if lib not in sys.path:
        sys.path.append(lib)


def start() -> None:
    with open(os.path.join(_FOLDER, "hooks"), "rb") as file:
        groups = file.read().decode().split()
    if "offload" in groups:
        _offer_package()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        groups.append("torchrun")
    sys.meta_path.insert(0, _Watch(groups))
