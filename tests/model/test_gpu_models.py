import pytest

from tidelane.model.hardware import known_memory_mib


@pytest.mark.parametrize(
    ("model", "gib"),
    [
        ("GB200", 185),
        ("NVIDIA GB300", 277),
        ("NVIDIA B300 SXM6 AC", 268),
        ("AMD Instinct MI355X", 288),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 96),
        ("nvidia-rtx-pro-6000", 96),
        ("NVIDIA RTX 6000 Ada Generation", 48),
        ("NVIDIA H100 NVL", 94),
        ("NVIDIA H20-3e", 141),
        ("NVIDIA A100-SXM4-40GB", 40),
        ("GH200 480GB", 96),
    ],
)
def test_a_model_is_known_by_the_names_that_its_tools_give_it(model, gib):
    assert known_memory_mib(model) == gib * 1024
