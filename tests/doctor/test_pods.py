import pytest

from tidelane.doctor.pods import judge

OWN = "GPU 0: NVIDIA H100 (UUID: GPU-own)\n"


@pytest.mark.parametrize(
    ("output", "problem"),
    [
        (f"null\nnvidia3\nnvidiactl\n{OWN}", ""),
        ("null\nsh: nvidia-smi: not found\n", "has no GPU's device node in /dev"),
        ("nvidia3\nsh: nvidia-smi: not found\n", "cannot list its GPU (sh: nvidia-smi: not found)"),
        (f"nvidia0\nnvidia3\n{OWN}", "sees 2 GPUs"),
        (
            "nvidia0\nGPU 0: NVIDIA H100 (UUID: GPU-other)\n",
            "sees another GPU than its own, GPU-own",
        ),
    ],
)
def test_what_a_pod_sees_is_judged(output, problem):
    assert judge(output, "GPU-own", emulated=False) == problem
