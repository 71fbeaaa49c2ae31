"""Putting `tidelane.torch` into a job that neither has it nor imports it."""

import os
import shutil
from pathlib import Path

from tidelane.model.protocol import Launch

_PACKAGE = Path(__file__).parents[1] / "torch"


def install(folder: Path, launch: Launch) -> dict[str, str]:
    """Copy the package into a task's control folder, and return the variables that load it."""
    if launch.spec.get("offload") not in ("torch", "vmm"):
        return {}
    inherited = None if launch.spec.get("image") else os.environ.get("PYTHONPATH")
    paths = (_copy_package(folder), launch.env.get("PYTHONPATH", inherited))
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def _copy_package(folder: Path) -> str:
    """Returns the folder of the `sitecustomize` that starts it."""
    package, start = folder / "lib" / "tidelane" / "torch", folder / "site"
    package.mkdir(parents=True, exist_ok=True)
    start.mkdir(exist_ok=True)
    for module in _PACKAGE.glob("*.py"):
        shutil.copyfile(module, package / module.name)
    shutil.copyfile(_PACKAGE / "_injection.py", start / "sitecustomize.py")
    for path in (*start.parent.glob("lib/**/*"), start.parent / "lib", start, *start.iterdir()):
        path.chmod(0o755 if path.is_dir() else 0o644)
    return str(start)
