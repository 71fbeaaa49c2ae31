"""What a process needs in its environment to offload through torch_memory_saver.

The orders are those of `attached`. The library is not named in LD_PRELOAD, because it lies in the
job's own environment, and would fail to load in each shell of the job that cannot find libcudart.
`tidelane.torch` loads it just before PyTorch.
"""

from tidelane.model.protocol import Launch

_DEFAULTS = {
    "TMS_INIT_ENABLE": "1",  # In every thread, and not only inside a `region`.
    "TMS_INIT_ENABLE_CPU_BACKUP": "1",
    "TMS_RETAIN_CPU_BACKUP": "1",  # Pinning takes twenty times as long as the copy.
    "NCCL_GRAPH_REGISTER": "0",  # NCCL would keep hold of pages that an offload replaces.
}


def environment(launch: Launch) -> dict[str, str]:
    unset = {name: value for name, value in _DEFAULTS.items() if name not in launch.env}
    return {"TIDELANE_OFFLOAD": "vmm", **unset}
