"""What a header means for a job. tests/suites/slurm checks its syntax against the real sbatch."""

from datetime import datetime

import pytest

from tidelane.batch.streams import file_name
from tidelane.formats.sbatch.job import read_job
from tidelane.formats.sbatch.options import from_command_line
from tidelane.model.errors import Refused


def job(header, flags="", env=None):
    given, _ = from_command_line(flags.split())
    return read_job(f"#!/bin/sh\n#SBATCH {header}\ntrue\n", "job.sh", given, env=env)


def size(spec):
    return tuple(spec.get(field) for field in ("nodes", "gpu", "cpu", "memory", "max_duration"))


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("--gres=gpu -t 90", (1, 1, None, None, "1h30m")),
        ("--gres=gpu:a100,nvme:10 --mem-per-gpu=2G", (1, "A100:1", None, "2GiB", None)),
        ("-N2 --gpus=h100:4 --cpus-per-gpu=3 --mem-per-cpu=512", (2, "H100:2", 6, "3GiB", None)),
        ("--gpus=16 -t 1-12", (2, 8, None, None, "1d12h")),
        ("--gpus=8 --gpus-per-node=4", (2, 4, None, None, None)),
        ("-n 4 --gpus-per-task=3 -c2", (2, 6, 4, None, None)),
        ("-n5 -N2 -c2", (2, None, 6, None, None)),
        ("-N2-4 --mem=0 -t 0", (2, None, None, None, None)),
    ],
)
def test_amounts_become_amounts_per_node(header, expected):
    assert size(job(header).spec) == expected


def test_flags_override_variables_which_override_the_header():
    env = {"SBATCH_TIMELIMIT": "20", "SBATCH_JOB_NAME": "from-env"}

    spec = job(
        "-t 10 -J h --mem-per-cpu=1G --gres=gpu:8", "-t30 --mem=3G --gpus-per-node=2", env
    ).spec

    assert (spec["name"], size(spec)) == ("from-env", (1, 2, None, "3GiB", "30m"))


def test_dependencies_and_a_name_that_needs_respelling():
    spec = job("-J 'my run/2' -d afterok:1:2_7,afternotok:3,4 --nice").spec

    assert (spec["after"], spec["after_failure"], spec["after_any"]) == (["1", "2.7"], ["3"], ["4"])
    assert (spec["name"], spec["slurm"]["job_name"], spec["priority"]) == (
        "my-run-2",
        "my run/2",
        -100,
    )


def test_what_is_ignored_is_named():
    assert job("-p gpu --tmp=1G --hint=x\necho\n#SBATCH -N2").warnings == [
        "job.sh:4: ignoring this #SBATCH line, as Slurm does: it comes after the first command.",
        "ignoring --tmp, --hint.",
    ]


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("--deadline=now+1hour", "job.sh:2: --deadline: a job waits"),
        ("--begin=soon", "--begin: 'soon' is not a time"),
        ("-L 'a|b'", "not a list of licenses"),
        ("-N1\n#SBATCH hetjob", "job.sh:3: a job's nodes are all alike"),
        ("-d aftercorr:5", "--dependency: 'aftercorr:5' is not supported"),
        ("-d afterok:5?afterok:6", "waits for all"),
        ("-N2 --gpus=3", "--gpus: 3 GPUs in all do not match 2 nodes"),
        ("-m cyclic", "--distribution"),
        ("--array=0-999999999", "above the limit of 100000"),
        ("-N 99999 --ntasks-per-node=99999", "more than the limit"),
        ("--gres=gpu:5000", "job.sh: gpu: 5000 is above the limit"),
        ("-N3 -w a,b", "it needs 3. List them all"),
        ("--image=torch:1", "with --container-image"),
        ("--nodez=2", "Did you mean --nodes"),
    ],
)
def test_what_would_change_the_result_is_refused(header, message):
    with pytest.raises(Refused, match=message):
        job(header)


@pytest.mark.parametrize(
    ("given", "begin"),
    [
        ("now+2hours", "2h"),
        ("now+90", "90s"),
        ("16:00", "2027-03-01T16:00:00+02:00"),
        ("noon", "2027-03-02T12:00:00+02:00"),
        ("9:30PM", "2027-03-01T21:30:00+02:00"),
        ("tomorrow", "2027-03-02T00:00:00+02:00"),
        ("04/05/27", "2027-04-05T00:00:00+02:00"),
        ("2027-04-05T06:07:08", "2027-04-05T06:07:08+02:00"),
    ],
)
def test_a_begin_time_is_read_by_the_submitters_clock(given, begin):
    now = datetime.fromisoformat("2027-03-01T14:00+02:00")

    spec = read_job(f"#!/bin/sh\n#SBATCH -H -b {given}\n", "job.sh", now=now).spec

    assert (spec["begin"], spec["hold"]) == (begin, True)


def test_licenses_are_shared_out_over_the_nodes():
    assert job("-N2 -L matlab:4,ansys@db").spec["resources"] == {"matlab": 2, "ansys@db": 1}


def test_named_nodes_are_hostlists_and_give_the_count():
    spec = job("-w gpu[01-03] -x login,cpu[1-2]").spec

    assert (spec["nodes"], spec["node_list"]) == (3, ["gpu01", "gpu02", "gpu03"])
    assert spec["exclude_nodes"] == ["login", "cpu1", "cpu2"]


def test_mail_types_become_events():
    asked = job("--mail-type=begin,FAIL,ARRAY_TASKS --mail-user=ada@lab.example").spec["notify"]
    assert asked == {"when": ["started", "failed"], "email": ["ada@lab.example"], "each_job": True}
    assert "notify" not in job("--mail-type=ALL --mail-user=<YourNetID>@lab.example").spec


def steps(body, **env):
    return read_job(f"#!/bin/bash\n#SBATCH -N2\n{body}\n", "job.sh", env=env)


def test_the_image_of_the_steps_becomes_the_jobs():
    body = """: "${TAG:=24.01}"
export IMAGE="docker://nvcr.io#nvidia/pytorch:${TAG}"
# srun --container-image=old
ARGS=(--container-image "$IMAGE" --container-mounts=$DATA:/data:ro,/fsx)
srun "${ARGS[@]}" python train.py"""
    env = {"DATA": "/mnt/sets", "PATH": "/usr/bin", "LD_LIBRARY_PATH": "/opt/lib"}

    found = steps(body, **env)

    assert found.spec["image"] == "nvcr.io/nvidia/pytorch:24.01"
    assert found.spec["volumes"] == ["/mnt/sets:/data:ro", "/fsx:/fsx"]
    assert found.inherited(env) == ({"DATA": "/mnt/sets"}, [])


@pytest.mark.parametrize(
    ("body", "warning"),
    [
        ("srun -l \\\n  --mpi=pmix ./solver", "job.sh:4: this srun will fail. --mpi: Tidelane has"),
        ("mpirun -np 16 ./solver", "job.sh:3: mpirun cannot start ranks on other nodes"),
        ("srun --container-image=/fsx/a.sqsh true", "will fail. --container-image: an image in"),
        ("I=$(cat tag)\nsrun --container-image=$I true", "is not known before the job runs"),
        ("srun --container-image=a true\nsrun --container-image=b true", "job.sh:4: this srun"),
    ],
)
def test_a_step_that_will_fail_is_named_beforehand(body, warning):
    assert warning in steps(body).warnings[-1]
    assert steps("srun --mpi=none true").warnings == []


def test_credentials_go_along_only_when_named():
    env = {"LR": "1", "HF_TOKEN": "t", "DB": "pg://u:p@h", "TIDELANE_TOKEN": "t", "TOKENIZERS": "1"}

    assert job("").inherited(env) == ({"LR": "1", "TOKENIZERS": "1"}, ["DB", "HF_TOKEN"])
    named = job("--export=HF_TOKEN,A=b", env=env)
    assert (named.spec["env"], named.inherited(env)) == ({"HF_TOKEN": "t", "A": "b"}, ({}, []))


def test_output_patterns():
    env = {"SLURM_JOB_ID": "12", "SLURM_JOB_NAME": "%j", "SLURM_ARRAY_TASK_ID": "3"}

    assert file_name("%x-%4j-%A_%2a-100%%-%q", env) == "%j-0012-12_03-100%-%q"


def test_public_scripts(reference):
    scripts = (reference / "inputs/sbatch").iterdir()

    specs = {path.stem: read_job(path.read_text(), path.name).spec for path in scripts}

    assert {name: size(spec) for name, spec in specs.items()} == {
        "bigscience_array": (1, None, 40, None, "20h"),
        "bloom176b": (24, 8, 64, None, "4d4h"),
        "csc": (2, "V100:4", 40, "320GiB", "15m"),
        "mila_checkpointing": (1, "L40S:1", 4, "16GiB", "15m"),
        "mila_multinode": (2, "L40S:2", 8, "32GiB", "15m"),
        "openr1_train": (1, 8, None, None, "3d"),
        "princeton_ddp": (2, 2, 16, "32GiB", "5m"),
        "torchtitan": (4, 8, 96, None, None),
    }
    assert specs["bigscience_array"]["array"] == "0..497"
    signal = specs["mila_checkpointing"]["slurm"]["signal"]
    assert signal == {"name": "TERM", "before": "300s", "to": "script"}
