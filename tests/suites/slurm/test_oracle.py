"""The real sbatch says what a header means."""

import re

import pytest

from harness.live import until
from tidelane.formats.hostlists import expand
from tidelane.formats.sbatch.job import read_job
from tidelane.formats.sbatch.options import SLURM, from_command_line
from tidelane.formats.slurm_units import parse_limit, parse_memory
from tidelane.model.errors import Refused
from tidelane.model.specs.parsing import parse_spec

WORDS = [
    *('-J "a b" -N2', "-J a b", "-J a#b", r"-J a\#b", "-J 'a#b'", r"-J a\ b", '-J a"b c"d'),
    *('-J "open', r'-J "a\"b"', r"-J 'a\'b'", '-J ""', "-J $USER", "-J=a", "-J a -J b", "-Jné"),
    *("--job a", "--tim=5", "--time 5 # -N2", "-t 1:00:00#c", "-QN2", "--nodes = 2", "--nodes=+2"),
    *("--exclusive=user", "--exclusive user", "--nice 5", "--requeue=1", "--nodez=2", "-Z", "-N"),
    *("-N2 -- -N3", "--no-requeue", "--no-requeue --requeue", "-N\n#SBATCH 2", "\t-N\t2\t"),
]
LINES = [
    f"-N2\n{lines}"
    for lines in (
        *(" #SBATCH -N3", "\n\n# note\n#SBATCH -N3", "  # note\n#SBATCH -N3", "##SBATCH -N3"),
        *("echo\n#SBATCH -N3", "#SBATCH-N3", "#sbatch -N3", "# SBATCH -N3", "#SLURM -N3"),
        *("#SBATCH", "#SBATCH # -N3", " \t\n#SBATCH -N3"),
    )
]
TIMES = ["5", "1:30", "0:01", "2:03:04", "1-2", "1-2:3", "1-2:3:4", "100:00:00", "1:90:90", "0"]
TIMES += ["infinite", "UNLIMITED", "-1", "1.5", "1h", "1:2:3:4", "1-2-3"]
AMOUNTS = [
    *(f"--mem={size}" for size in ("512", "1500K", "2g", "2GB", "1.5G", "1GiB", "-1")),
    *(f"-a {array}" for array in ("4", "0-3", "1-7:2%2", "3,1,1", "[1-3]", "1-3%0", "5-1", "x")),
    *(f"--signal={signal}" for signal in ("USR1", "B:SIGUSR1@90", "b:usr1", "RB:10", "10@70000")),
    *("-n5 -N2", "-n2 -N4", "-N2 --ntasks-per-node=3", "-N2 --ntasks-per-node=2 -n3", "-c0", "-n0"),
    *("--gpus-per-task=1 -G4", "--gpus-per-task=2 -N2", "--ntasks-per-gpu=2 -G2", "-G4 -N2"),
    *("--mem=1G --mem-per-cpu=1G", "--cpus-per-gpu=2 -G2 -c1", "--gres=gpu:1 --gres=gpu:h100:2"),
    *("--gres=gpu", "--gres=gpu:h100", "--gres=none", "--gpus-per-node=2 -G4", "-c3 -n2 -N1"),
]


def by_slurm(slurm, script, flags):
    submitted = slurm.run("sbatch", "--hold", *flags, input=script, check=False)
    if submitted.returncode:
        return "refused"
    job = slurm.queue("%A", "--sort=-i")[0]
    shown = slurm.run("scontrol", "show", "job", job).stdout
    slurm.run("scancel", job)
    fields = dict(re.findall(r"(\S+?)=(\S*)", shown))
    nodes = int(fields["NumNodes"].partition("-")[0])
    indexes = fields.get("ArrayTaskId", "").partition("%")[0]
    return {
        "name": re.search("JobName=(.*)", shown)[1],
        "nodes": nodes,
        "gpus": _gpus(fields, nodes),
        "limit": parse_limit(fields["TimeLimit"]),
        "memory": parse_memory(fields.get("MinMemoryNode", "0")),
        "cpus_per_task": int(fields["CPUs/Task"]),
        "requeue": fields["Requeue"] == "1",
        "array": [int(index) for index in expand(f"[{indexes}]")] if indexes else [],
    }


def _gpus(fields, nodes):
    times = {"TresPerJob": 1, "TresPerNode": nodes, "TresPerTask": int(fields["NumTasks"])}
    for field in filter(fields.get, times):
        count = fields[field].rpartition(":")[2]
        return times[field] * (int(count) if count.isdecimal() else 1)
    return 0


def by_tidelane(script, flags):
    try:
        job = parse_spec(read_job(script, "sbatch", from_command_line(flags)[0]).spec)
    except Refused:
        return "refused"
    return {
        "name": job.slurm.job_name or job.name,
        "nodes": job.nodes.min,
        "gpus": job.gpu.count * job.nodes.min if job.gpu else 0,
        "limit": job.max_duration,
        "memory": job.memory,
        "cpus_per_task": job.slurm.cpus_per_task or 1,
        "requeue": job.slurm.requeue,
        "array": list(job.array_indexes()),
    }


@pytest.mark.parametrize(
    ("header", "flags"),
    [
        *((header, []) for header in (*WORDS, *LINES, *AMOUNTS)),
        *((f"--time={time}", []) for time in TIMES),
        ("-N2 -t 5 -J header", ["-N3", "--job-name", "flag"]),
        ("--mem=1G --gres=gpu:4", ["--mem=3G", "--gres=gpu:1"]),
    ],
)
def test_a_header_means_what_it_means_to_sbatch(slurm, header, flags):
    script = f"#!/bin/sh\n#SBATCH {header}\ntrue\n"

    assert by_tidelane(script, flags) == by_slurm(slurm, script, flags)


def test_every_option_that_sbatch_lists_is_known(slurm):
    listed = set(
        re.findall(r"^ +(?:-\w,? +)?--([\w-]+)", slurm.run("sbatch", "--help").stdout, re.M)
    )

    assert listed - SLURM.keys() == {"version"}


SAME_ON_BOTH = """#!/bin/bash
#SBATCH -J twin -N2 --ntasks-per-node=2 -c1 --mem=100M --gpus-per-task=1 -a 4 -o %x-%3a.out
env | grep -E '^SLURM_(JOB_NAME|JOB_NUM_NODES|NNODES|NTASKS.*|NPROCS|TASKS_PER_NODE|PROCID|NODEID|\
LOCALID|CPUS_PER_TASK|MEM_PER_NODE|GPUS_(ON_NODE|PER_TASK)|ARRAY_TASK_(ID|MIN|MAX|COUNT))=' | sort
scontrol show hostnames "$SLURM_JOB_NODELIST" | wc -l
show='echo $SLURM_STEP_ID $SLURM_NTASKS $SLURM_NODEID $SLURM_LOCALID $CUDA_VISIBLE_DEVICES'
srun -l sh -c "$show" | sort
srun -l -N1 -n1 sh -c "$show"
srun sh -c 'exit $SLURM_PROCID' 2>/dev/null; echo $?
"""


ONE_TASK_A_GPU = """#!/bin/bash
#SBATCH -N2 --gpus-per-node=2 --ntasks-per-gpu=1 -o twin-004.out
srun -l printenv CUDA_VISIBLE_DEVICES | sort
"""


@pytest.mark.parametrize("script", [SAME_ON_BOTH, ONE_TASK_A_GPU], ids=["variables", "binding"])
def test_a_script_prints_the_same_under_both(slurm, live, script):
    live.up("H100:2", gateway=False).start("b", "agent", "--name=b", "--emulate-gpus=H100:2")
    slurm.run("sbatch", input=script)

    assert live.cli("sbatch", "--wait", input=script).returncode == 0

    until(lambda: not slurm.queue())
    theirs = (slurm.folder / "twin-004.out").read_text().splitlines()
    assert (live.folder / "twin-004.out").read_text().splitlines() == theirs
