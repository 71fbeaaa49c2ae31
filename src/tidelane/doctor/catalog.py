"""Every check, in the order in which they run."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tidelane.doctor import handovers, installation, integrity, nvidia, pods
from tidelane.doctor.check import Check
from tidelane.model.errors import Refused, suggestion

TORCH = ("torch",)
TRAINER = (*TORCH, "transformers", "accelerate")
VMM = (*TORCH, "torch_memory_saver")
_EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def _stack(
    name: str, needs: tuple[str, ...] = TORCH, can_rehearse: bool = True, **options: Any
) -> Check:
    label = f"{name}-{options['method']}" if "method" in options else name
    run = partial(integrity.stack, name=name, **options)
    return Check(label, run, 30, needs, can_rehearse=can_rehearse, parallel=True)


INSTALL = Check("install", installation.install, 2, uses_gpu=False)
CHOOSE_CARD = Check("gpu", nvidia.choose_card, 2, uses_gpu=False)

PLAIN = (
    INSTALL,
    Check("policies", installation.policies, 2, uses_gpu=False),
    Check("state-folder", installation.state_folder, 1, uses_gpu=False),
    Check("server", installation.server, 1, uses_gpu=False),
    Check("nodes", installation.nodes, 1, uses_gpu=False),
    Check("pod", pods.sees_its_gpu, 60, uses_gpu=False),
)

# The main figures come first, in case time runs out. The driver's checkpoint comes last, because
# an error in it can leave a process stuck on the card.
ON_GPU = (
    Check("pytorch", nvidia.pytorch, 8, TORCH),
    Check("nvml", nvidia.nvml, 5, TORCH, can_rehearse=False),
    Check("offload", partial(handovers.offload, method="torch", rounds=3), 50, TORCH),
    Check("wake", partial(handovers.wake, rounds=3, cold_rounds=1), 80, TORCH),
    Check("pause", partial(handovers.pause, requests=20, steps=20), 55, TORCH),
    Check("offload-vmm", partial(handovers.offload, method="vmm", rounds=2), 40, VMM),
    _stack("compile"),
    _stack("trainer", TRAINER),
    _stack("peft", (*TRAINER, "peft")),
    Check("bits", partial(integrity.bits, offloads=3, pauses_between=7), 40, TORCH, parallel=True),
    _stack("lightning", (*TORCH, "lightning")),
    _stack("ddp", full_gib=2.5),  # More than an offload may leave behind in its buckets.
    Check("stop-offloaded", integrity.stop_while_offloaded, 30, TORCH, parallel=True),
    _stack("fsdp"),
    _stack("amp"),
    _stack("cuda-graph", can_rehearse=False, may_refuse=True),
    _stack("cuda-graph", VMM, can_rehearse=False, method="vmm"),
    _stack("cupy", (*TORCH, "cupy"), can_rehearse=False, may_refuse=True),
    Check("demo", integrity.demo, 40),
    Check(
        "offload-expandable",
        partial(handovers.offload, method="torch", rounds=1, full_gib=8, env=_EXPANDABLE),
        20,
        TORCH,
        can_rehearse=False,
    ),
    Check("checkpoint-api", nvidia.checkpoint_api, 5, TORCH, can_rehearse=False),
    Check(
        "offload-driver",
        partial(handovers.offload, method="driver", rounds=1, full_gib=2),
        20,
        TORCH,
        can_rehearse=False,
    ),
)


def select(gpu: bool, only: Sequence[str]) -> list[Check]:
    if not only:
        return [INSTALL, CHOOSE_CARD, *ON_GPU] if gpu else list(PLAIN)
    known = {check.name: check for check in (*PLAIN, CHOOSE_CARD, *ON_GPU)}
    wanted = {name.strip() for names in only for name in names.split(",")}
    if unknown := sorted(wanted - known.keys()):
        raise Refused(f'--only: there is no check "{unknown[0]}". {suggestion(unknown[0], known)}')
    if any(known[name].uses_gpu for name in wanted):
        wanted.add(CHOOSE_CARD.name)
    return [check for name, check in known.items() if name in wanted]
