"""Damaged files are read or refused, and nothing else. TIDELANE_FUZZ sets how many of each."""

import os
import random
from contextlib import suppress

import pytest

from tidelane.formats.job_traces import read_job_trace
from tidelane.formats.query import parse_query
from tidelane.formats.sbatch.job import read_job
from tidelane.formats.slurm_topology import parse_topology
from tidelane.formats.spec_files import read_specs
from tidelane.formats.text import MIB, read_text
from tidelane.formats.topology import read_topology
from tidelane.formats.traffic import read_traffic
from tidelane.model.errors import Refused

ROUNDS = int(os.environ.get("TIDELANE_FUZZ", 150))
SPLINTERS = [
    *"\n\t ,;:|\"'\\[]{}-.*&!#%=()?<>@/0²٣é\ufeff\x85",
    *(
        "",
        "",
        "",
        "-1",
        "1e999",
        "nan",
        "9" * 5000,
        "null",
        "<<: ",
        "!!binary ",
        "&a ",
        "*a",
        "---\n",
    ),
    *("~x", "24:60", "+99:99", "Jan", "0000", '"\\0"', '"\\ud800"', '"\\U99999999"', "%YAML 1.9\n"),
]
READERS = {
    "specs": (
        lambda path: read_specs([path]),
        "type: job\nname: a\nrun: [x, y]\ngpu: H100:2\nworkdir: here\nenv: {A: 1}\nnodes: 1..2\n"
        "max_duration: 1:30:00\n---\ntype: queue\nname: q\nlimit: {L4: 2}\n",
    ),
    "traffic": (read_traffic, "time;requests\n13.05.2024 10:00;1,5\n14 May 2024 11:00 +0200;2 K\n"),
    "pods' traffic": (read_traffic, "time,value,pod\n0,1,a\n5,2,b\n60,3,a\n60,3,a\n"),
    "log": (read_traffic, '{"time": 1, "status": 200}\n{"time": 9, "u": {"n": 2}}\n{"time": 11}'),
    "prometheus": (
        read_traffic,
        '{"data": {"resultType": "matrix", "result": [{"metric": {}, "values": [[1, "2"]]}]}}',
    ),
    "workers": (read_job_trace, "submit,duration,gpus,nodes\n0,60,8,2\n5,60,1,4\n"),
    "swf": (read_job_trace, "; Version: 2\n1 0 2 50 6 -1 -1 4 90 -1 1 7 1 -1 1 -1 -1 -1\n"),
    "jobs": (
        read_job_trace,
        "submit_time,duration,gpus\n2024-05-13T07:01:55Z,66.0,1\n2024-05-14,5,16\n",
    ),
    "sacct": (
        read_job_trace,
        "JobID|User|Submit|Elapsed|Timelimit|NNodes|AllocTRES|State\n"
        "7|ada|2024-05-13T07:01:55|1-02:03:04|2-00:00:00|2|cpu=8,gres/gpu=4,mem=1G|COMPLETED\n",
    ),
    "topology": (
        read_topology,
        "\tGPU0\tGPU1\tCPU Affinity\nGPU0\t X \tNV2\t0-7\nGPU1\tNV2\t X \t0-7\n",
    ),
    "topology.conf": (
        lambda path: parse_topology(read_text(path, MIB), "x"),
        "SwitchName=top Switches=s[1-2]\nSwitchName=s1 Nodes=n[01-04]\nSwitchName=s2 Nodes=m1,m2\n",
    ),
    "sbatch": (
        lambda path: read_job(read_text(path, MIB), "x", env={}),
        "#!/bin/bash\n#SBATCH -N 2 --gres=gpu:h100:4 -t 1-02:00\n#SBATCH --mem=64G -a 1-9:2%3\n"
        "#SBATCH --ntasks-per-node=4 -c 2 -J 'a b' --signal=B:USR1@90\nsrun python train.py\n",
    ),
    "query": (lambda path: parse_query(read_text(path, MIB)), 'state:running gpu>=8 -owner:"ada"'),
}


def damaged(text, chance):
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(text) + 1)
        text = text[:at] + chance.choice(SPLINTERS) + text[at + chance.choice([0, 0, 1, 3, 12]) :]
    return text


@pytest.mark.parametrize(("read", "sample"), READERS.values(), ids=READERS)
def test_a_damaged_file_is_read_or_refused(tmp_path, read, sample):
    (path := tmp_path / "input").write_text(sample)
    assert read(path)

    for seed in range(ROUNDS):
        path.write_text(damaged(sample, random.Random(seed)))  # A failure leaves its input here.
        with suppress(Refused):
            read(path)
