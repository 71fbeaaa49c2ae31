"""Putting `tidelane.torch` into a job that neither has it nor imports it."""

import functools
import io
import os
import zipfile
from pathlib import Path

from tidelane.model.protocol import Launch

_PACKAGE = Path(__file__).parents[1] / "torch"


def install(folder: Path, launch: Launch) -> dict[str, str]:
    """Copy the package into a task's control folder, and return the variables that load it."""
    if not (hooks := _hooks(launch)):
        return {}
    inherited = None if launch.spec.image else os.environ.get("PYTHONPATH")
    paths = (_copy_package(folder, hooks), launch.env.get("PYTHONPATH", inherited))
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def _hooks(launch: Launch) -> list[str]:
    """The groups of hooks in `tidelane.torch._injection` that it is to have."""
    hooks = ["offload"] if launch.spec.offload in ("torch", "vmm") else []
    # Our PYTHONPATH would hide the one of an image, so a job that has an image has to ask.
    asked = hooks or launch.env.get("TIDELANE_AUTO_RESUME") == "1"
    if not launch.is_service and (asked or not launch.spec.image):
        hooks.append("trainers")
        # A Slurm script starts its ranks by itself.
        if "," in launch.env.get("TIDELANE_NODES", "") and launch.spec.slurm is None:
            hooks.append("gang")
    return hooks


def _copy_package(folder: Path, hooks: list[str]) -> str:
    """Returns the folder of the `sitecustomize` that starts it."""
    for name, content in (_files() | {"site/hooks": " ".join(hooks).encode()}).items():
        (path := folder / name).parent.mkdir(exist_ok=True)
        path.parent.chmod(0o755)
        path.write_bytes(content)
        path.chmod(0o644)
    return str(folder / "site")


@functools.cache
def _files() -> dict[str, bytes]:
    """The package goes as one archive, since every job waits for it to be written."""
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as package:
        package.writestr("tidelane/", b"")
        for module in _PACKAGE.glob("*.py"):
            package.writestr(f"tidelane/torch/{module.name}", module.read_bytes())
    return {
        "lib/tidelane.zip": archive.getvalue(),
        "site/sitecustomize.py": (_PACKAGE / "_sitecustomize.py").read_bytes(),
        "site/_tidelane_injection.py": (_PACKAGE / "_injection.py").read_bytes(),
    }
