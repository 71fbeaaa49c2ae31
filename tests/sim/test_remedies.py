"""Each cause of loss comes with a remedy. Here each is tried, and must win most of it back."""

import pytest

from harness.sim import Run, job, nodes, scenario, service, settings
from tidelane.accounting.loss import CAUSES

WAVES = [(minute * 60, minute // 10 % 2) for minute in range(61)]
"""One replica is needed in every other ten minutes."""
SHARING = {"gpu_memory": "30GiB"}


def rounding(folder, mended):
    fields = SHARING if mended else {}
    chat = service(folder, "chat", [(0, 0.25)], replicas=1, **fields)
    return nodes(gpus=1), chat, job("train", "9d", **fields)


def headroom(folder, mended):
    fields = {"replicas": "1..8", "offload": "vllm"} if mended else {"replicas": 8}
    return nodes(), service(folder, "chat", [(0, 1)], **fields), job("train", "9d", array=8)


def copies(folder, mended):
    fields = SHARING if mended else {}
    chat = service(folder, "chat", WAVES, replicas="0..1", offload="vllm", **fields)
    return nodes(gpus=1), chat, job("train", "9d", offload="torch", **fields)


def cold_starts(folder, mended):
    chat = service(folder, "chat", WAVES, replicas="0..1", offload="vllm" if mended else "none")
    return nodes(gpus=1), chat, job("train", "9d", offload="torch" if mended else "none")


lost_work = cold_starts


def fragments(folder, mended):
    return nodes(), job("train", "9d", gpus=4 if mended else 6, array=4)


def reservations(folder, mended):
    def limited(name, minutes, **fields):
        limit = {"max_duration": f"{minutes + 2}m"} if mended else {}
        return job(name, f"{minutes}m", **fields, **limit)

    large = job("large", "1h", gpus=8, simulate={"submit": "1s"})
    small = limited("small", 10, array=20, simulate={"submit": "2s"})
    return nodes(), limited("first", 70, gpus=6), large, small


def no_work(folder, mended):
    return nodes(), job("train", "9d"), *[job("filler", "9d", array=8, priority=-1)] * mended


@pytest.mark.parametrize("cause", CAUSES)
def test_the_remedy_wins_most_of_it_back(tmp_path, cause):
    before, after = (
        Run(tmp_path, *globals()[cause](tmp_path, mended), settings(until="1h", warm_up="15m"))
        for mended in (False, True)
    )

    lost = getattr(before.result.loss, cause)
    assert getattr(after.result.loss, cause) < lost / 2
    assert after.result.goodput > before.result.goodput + lost / 2


def test_the_command_and_the_html_report_give_the_remedies(live):
    scenario(live.folder, *fragments(live.folder, False), settings(until="2h", warm_up="1h"))

    printed = live.cli("simulate", "scenario.yaml", "--html=report.html").stdout

    assert f"Fragments (25.0%): {CAUSES['fragments'].remedy}" in printed
    assert CAUSES["headroom"].remedy not in printed
    assert "Give jobs a <code>max_duration</code>" in (live.folder / "report.html").read_text()
