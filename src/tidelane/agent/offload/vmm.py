"""What a process needs in its environment to offload through torch_memory_saver.

The orders are those of `attached`. The library is not named in LD_PRELOAD, because it lies in the
job's own environment, and would fail to load in each shell of the job that cannot find libcudart.
`tidelane.torch` loads it just before PyTorch.
"""

from tidelane.model.protocol import Launch


def environment(launch: Launch) -> dict[str, str]:
    return {"TIDELANE_OFFLOAD": "vmm"} if launch.spec.offload == "vmm" else {}
