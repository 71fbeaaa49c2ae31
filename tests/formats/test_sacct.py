import json

import pytest

from tidelane.formats.sacct import read_sacct
from tidelane.model.errors import Refused

DUMP = """\
JobID|User|JobName|Submit|Start|Elapsed|Timelimit|AllocTRES
7|ada|sweep|2026-01-05T09:00:00|2026-01-05T09:10:00|1-02:00:00|2-00:00:00|cpu=64,gres/gpu:a100=16,gres/gpu=16,mem=1.5T,node=2
7.batch||batch|2026-01-05T09:10:00|2026-01-05T09:10:00|1-02:00:00||cpu=32,gres/gpu=8,node=1
8_3|bo|a|b "c
d|2026-01-05T09:00:30|2026-01-05T09:00:31|00:10:20|00:10:00|cpu=4,gres/gpu:l4=1,node=1
9|bo|never|2026-01-05T09:01:00|None|00:00:00|UNLIMITED|
"""


def facts(text):
    return [(job.name, job.owner, job.duration_s, job.gpus) for job in read_sacct(text, "dump")]


def test_jobs_are_read_without_their_steps_and_those_that_never_ran():
    sweep, late = read_sacct(DUMP, "dump")

    assert facts(DUMP) == [("7", "ada", 93600, 16), ("8_3", "bo", 620, 1)]
    assert late.submit_s - sweep.submit_s == 30
    assert sweep.fields == {
        "nodes": 2,
        "gpu": 8,
        "cpu": 32,
        "memory": "786432MiB",
        "max_duration": "2d",
    }
    assert late.fields["max_duration"] == "13m"


@pytest.mark.parametrize(
    "text",
    [
        "$ sacct -p\nJobID|Submit|ElapsedRaw|NNodes|ReqGRES|\n5|2026-01-05|60|2|gpu:v100:2|\n",
        "JobIDRaw|#Submit|#Start|#End|#ReqTRES\n5|#1767600000|#1767600010|#1767600070|#gres/gpu=4",
        "JobID|Submit|Elapsed|AllocGRES|SubmitLine\n5|2026-01-05T09:00:00|01:00|gpu:4|a | b\nc\n",
        'JobID,Submit,Elapsed,AllocTRES\n5,2026-01-05 09:00,0:01:00,"gres/gpu=4,node=1"\n',
        '"JobID"|"Submit"|"Elapsed"|"AllocTRES"\n"5"|"2026-01-05"|"01:00"|"gres/gpu=4"\n',
        "JobID|Submit|Elapsed|AllocTRES\n5|2026-01-05|01:00|gres/gpu=4\n|||\nTotal|||\n",
        "JobID              Submit    Elapsed  AllocTRES\n"
        "----- ------------------- ---------- ---------- \n"
        "5     2026-01-05T09:00:00   00:01:00 gres/gpu=4 \n",
    ],
)
def test_other_ways_to_export_the_same_job(text):
    assert facts(text) == [("5", "", 60, 4)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("JobID|Submit|Elapsed\n5|2026-01-05T09:00:00|01:00\n", "dump: it has no column AllocTRES"),
        ("JobID|Elapsed|AllocTRES\n5|01:00|node=1\n", "dump: it has no column Submit"),
        ("JobID|Submit|AllocTRES\n5|2026-01-05T09:00:00|node=1\n", "no column Elapsed"),
        (DUMP.replace("cpu=4,gres/gpu:l4=1,node=1", "cpu=4,gr+"), "dump:4: alloctres: sacct cut"),
        (DUMP.replace("|1-02:00:00|2", "|soon|2"), "dump:2: elapsed: 'soon' is not a time"),
        (DUMP + "10|cut", "dump:7: this row has 2 cells, not 8"),
    ],
)
def test_a_dump_that_cannot_be_trusted_is_refused(text, message):
    with pytest.raises(Refused, match=message):
        read_sacct(text, "dump")


def test_a_job_whose_clock_ran_backwards_is_left_out():
    assert facts(DUMP.replace("|1-02:00:00|2", "|INVALID|2")) == [("8_3", "bo", 620, 1)]


def test_another_kind_of_trace_is_left_to_its_reader():
    assert read_sacct("job_id,submit_time,duration,num_gpus\n1,0,60,8\n", "trace") is None


def test_public_dumps(reference, caplog):
    read = {path.stem: facts(path.read_text()) for path in (reference / "inputs/sacct").iterdir()}

    assert read == {
        "meta_2020_allfields": [],
        "meta_gpu_step_hashdelim": [],
        "meta_multiline_submitline": [
            ("201729", "test_user", 79396, 1024),
            ("201844", "test_user", 87356, 256),
        ],
        "slurm2sql_2019": [("43974388", "user1", 12805, 0), ("43977780", "user1", 17, 0)],
    }
    assert caplog.text.count("no job to simulate, only 1 job step") == 2


def test_a_dump_is_replayed_by_the_simulator(live):
    (live.folder / "history.txt").write_text(DUMP)
    scene = (
        "type: node\nname: dgx\ncount: 2\ngpu: H100:8\n---\ntype: simulation\njobs: history.txt\n"
    )
    (live.folder / "site.yaml").write_text(scene)

    done = live.cli("simulate", "site.yaml", "--events", "events.jsonl")

    assert done.returncode == 0, done.stderr
    events = map(json.loads, (live.folder / "events.jsonl").read_text().splitlines())
    assert [event["workload"] for event in events if event["event"] == "finished"] == ["7", "8_3"]
