"""The real torch_memory_saver, over a double of the CUDA calls that it makes."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tidelane.torch import _memory_saver_library, _methods
from tidelane.torch._devices import Emulated
from tidelane.torch._discovery import Inventory

HERE = Path(__file__).parent
ALLOCATOR = """
int cudaMalloc(void **, unsigned long);
void *segment(int size) { void *address; cudaMalloc(&address, size); return address; }
"""


def build_cuda(folder):
    """Laid out as pip installs it, with a library that calls `cudaMalloc` as PyTorch's does."""

    def compile_(*arguments):
        subprocess.run(["cc", "-shared", "-fPIC", *arguments], cwd=folder, check=True)

    (folder / "nvidia/cu13/lib").mkdir(parents=True)
    (folder / "torch_with_cuda").mkdir()
    (folder / "torch_with_cuda/version.py").write_text("cuda = '13.0'")
    (folder / "versions").write_text("libcudart.so.13 { global: *; };")
    (folder / "allocator.c").write_text(ALLOCATOR)
    runtime, linking = "nvidia/cu13/lib/libcudart.so.13", "-Wl,--version-script=versions,-soname"
    compile_(HERE / "virtual_memory.c", f"{linking},libcudart.so.13", "-o", runtime)
    compile_("allocator.c", runtime, "-o", "liballocator.so")
    (folder / "libcuda.so.1").symlink_to(runtime)


def test_pages_go_and_come_back_at_their_address_and_are_pinned_once(tmp_path):
    if not importlib.util.find_spec("torch_memory_saver") and not os.environ.get("CI"):
        pytest.skip("testbeds/torch/install has not been run")
    build_cuda(tmp_path)
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tmp_path), env.get("PYTHONPATH")]))

    said = subprocess.check_output(
        [sys.executable, HERE / "memory_saver_case.py"], cwd=tmp_path, env=env
    )

    assert json.loads(said) == {
        "handler_met_unmapped_pages": False,
        "pinnings_ahead": 1,
        "mapped_offloaded": 0,
        "mapped_restored": 4 << 20,
        "same_restored": True,
        "mapped_without_room": 0,
        "avoided": [0],
        "same_on_cpu": True,
        "pinnings": 1,
        "pinned": 4 << 20,
    }


@pytest.mark.parametrize(
    ("package", "reason"),
    [(None, "pip install torch_memory_saver"), (SimpleNamespace(origin="x"), "without CUDA")],
)
def test_what_is_missing_is_named(monkeypatch, tmp_path, package, reason):
    (tmp_path / "version.py").write_text("cuda = None")
    monkeypatch.setattr(_memory_saver_library, "obstacle", "")
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: package)

    _memory_saver_library.load(str(tmp_path))

    assert reason in _methods.MemorySaver(Emulated(), print).obstacle(Inventory())
