"""Packs Tidelane and its wheels in one file that Python runs: `python build.py OUTPUT.pyz`."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipapp
from pathlib import Path

ROOT = Path(__file__).parents[2]
MAX_MIB = 45
LEFT_OUT = ("cel-expr-python", "kubernetes-asyncio")
"""They are 19 and 4 MiB, and only policies and Kubernetes pools need them."""
GLIBC_MINORS = range(17, 29)


def pip(*arguments: object) -> None:
    quiet = ["--quiet", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), *quiet], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--python", default="3.12", help="the version on the target machine")
    options = parser.parse_args()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = [need for need in project["dependencies"] if not need.startswith(LEFT_OUT)]
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in GLIBC_MINORS)]
    with tempfile.TemporaryDirectory() as folder:
        pip("wheel", "--no-deps", f"--wheel-dir={folder}", ROOT)
        pip(
            "download",
            f"--dest={folder}",
            "--only-binary=:all:",
            f"--python-version={options.python}",
            *(f"--platform={platform}_x86_64" for platform in platforms),
            f"--constraint={ROOT / 'constraints.txt'}",
            *needs,
            *project["optional-dependencies"]["vmm"],
        )
        shutil.copyfile(Path(__file__).with_name("launcher.py"), Path(folder, "__main__.py"))
        Path(folder, "python-version").write_text(options.python)
        options.output.parent.mkdir(parents=True, exist_ok=True)
        zipapp.create_archive(folder, options.output, "/usr/bin/env python3", compressed=True)
    mib = options.output.stat().st_size / 2**20
    if mib >= MAX_MIB:
        sys.exit(f"{options.output} has {mib:.1f} MiB, and must stay under {MAX_MIB}.")
    print(f"{options.output}: {mib:.1f} MiB. Run it with: python3 {options.output.name}")


if __name__ == "__main__":
    main()
