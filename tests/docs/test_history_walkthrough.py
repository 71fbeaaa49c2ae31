"""docs/walkthroughs/your-history.md, with its made-up samples."""

import os
import re

from harness.walkthrough import ROOT, Walkthrough
from tidelane.formats.job_traces import read_job_trace

PAGE = "your-history.md"


def goodputs(text):
    return [float(each) for each in re.findall(r"[\d.]+", re.search("(?m)^Goodput.*", text)[0])]


def test_the_comparison_comes_out_as_the_page_reads_it(tmp_path):
    with Walkthrough(PAGE, tmp_path, dict(os.environ), varies=r"\d+(?:\.\d+)?") as reader:
        static, evict, tidal = goodputs(reader.through("--compare"))
        reader.finish()

    shown = goodputs((ROOT / "docs/walkthroughs" / PAGE).read_text())
    assert all(abs(a - b) < 5 for a, b in zip(shown, (static, evict, tidal), strict=True))
    assert evict - static > tidal - evict > 0
    assert "<html" in (tmp_path / "mysite/report.html").read_text()


def test_the_two_samples_hold_the_same_jobs():
    from_slurm, from_pods = (
        [(job.submit_s, job.duration_s, job.gpus) for job in read_job_trace(path)]
        for path in map(
            (ROOT / "examples/history").joinpath, ["made-up-sacct.txt", "made-up-pods.json"]
        )
    )

    assert len(from_slurm) == 70
    assert from_pods == from_slurm
