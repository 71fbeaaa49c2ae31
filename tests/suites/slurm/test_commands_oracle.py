"""The same jobs on the real Slurm and on Tidelane, and the text that each command gives for them.

Only ids, times and folders are masked. Where a format has no place for a 15-digit id, runs of
spaces count as one.
"""

import os
import re

import pytest

from harness.live import Live, until
from harness.slurm import TUNED, missing
from harness.slurm_accounting import SlurmWithAccounting
from harness.slurm_commands import LoginNode

SETTINGS = (*TUNED, "FirstJobId=70001")
SLEEP = "--wrap 'exec sleep 900'"
ON_N1 = "-w n1 -c1 --mem=1G"
FIRST = {
    "ok": f"{ON_N1} --wrap true",
    "bad": f"{ON_N1} -t 5 --wrap 'exit 3'",
    "gone": f"{ON_N1} -t 5 {SLEEP}",
    "sweep": f"{ON_N1} -t 5 -a 1-2 --wrap 'exit $((SLURM_ARRAY_TASK_ID - 1))'",
    "a-rather-long-name": f"-w n1 -t 1-2 -c2 --mem=2G --comment=hi --gres=gpu:8 {SLEEP}",
}
THEN = {
    "wide": "-N2 -c1 --mem=1536M --gres=gpu:h100:2 -t 90 --wrap true",
    "held": "-H -p infer -t 5 -c1 --mem=1G --wrap true",
    "later": "--begin=now+2days -t 5 -c1 --mem=1G --wrap true",
    "after": "-d afterok:<a-rather-long-name> -t 5 -c1 --mem=1G --wrap true",
    "many": "-H -a 1-3,5,8%2 -t 5 -c1 --mem=1G --wrap true",
}
ENDED = "<ok>,<bad>,<gone>,<sweep>"
CLUSTER = [
    {"type": "queue", "name": "default", "slurm": {"partitions": ["train"], "accounts": ["root"]}},
    {"type": "queue", "name": "serving", "slurm": {"partitions": ["infer"], "accounts": ["root"]}},
    *({"type": "node", "name": name, "cpu": 32, "memory": "64000MiB"} for name in ("n1", "n2")),
]


class Side:
    def __init__(self, run, folder):
        self._run, self._folder, self.ids = run, str(folder), {}

    def text(self, line):
        done = self._run(re.sub(r"<([\w-]+)>", lambda name: self.ids[name[1]], line))
        return done.returncode, done.stdout.replace(self._folder, "FOLDER"), done.stderr

    def submit(self, jobs):
        for name, options in jobs.items():
            code, said, errors = self.text(f"sbatch --parsable -A root -J {name} {options}")
            assert code == 0, errors
            self.ids[name] = said.strip()

    def awaits(self, line, wanted):
        until(lambda: self.text(line)[1].split() == wanted.split(), within=120)

    def set_the_scene(self):
        self.submit(FIRST)
        self.awaits("squeue -h -S j -o '%j %T'", "a-rather-long-name RUNNING gone RUNNING")
        self.text("scancel <gone>")
        self.awaits("squeue -h -o %j", "a-rather-long-name")
        self.submit(THEN)
        self.awaits("squeue -h -j <wide>,<after> -S j -o %r", "Dependency Resources")
        self.awaits("sacct -nXP -j <gone>,<wide> -o State", "CANCELLED by 0 PENDING")

    def masked(self, line):
        code, output, errors = self.text(line)
        for name, id_ in self.ids.items():
            output = re.sub(rf"\b{id_}(?!\d)", f"<{name}>", output)
        output = re.sub(r"\d{4}-\d\d-\d\dT[\d:]{8}|\w{3} \w{3} [ \d]\d [\d:]{8} \d{4}", "T", output)
        return code, output, errors


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    if reason := missing():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with (
        SlurmWithAccounting(settings=SETTINGS) as slurm,
        Live(tmp_path_factory.mktemp("oracle")) as live,
    ):
        live.start("server", "server", "--port=0")
        for name in slurm.nodes:
            live.start(name, "agent", f"--name={name}", "--emulate-gpus=H100:8")
        live.client.apply(CLUSTER)
        login = LoginNode(live)
        real = Side(lambda line: slurm.run("sh", "-c", line, check=False), slurm.folder)
        ours = Side(lambda line: login.run(line, check=False), live.folder)
        for side in (real, ours):
            side.set_the_scene()
        yield real, ours


@pytest.mark.parametrize(
    "line",
    [
        # What submitit, Snakemake and their like ask for.
        "sacct -o JobID,State,NodeList --parsable2 -j <ok> -j <bad> -j <gone> -j <wide>",
        "sacct -o JobID,State,NodeList --parsable2 -j <sweep> | sort",
        "sacct -o JobID,State,NodeList --parsable2 -j <a-rather-long-name>",
        "sacct -X --parsable2 --clusters all --noheader --format=JobIdRaw,State"
        " --starttime $(date -d -2days +%FT%H:00) --endtime now --name bad",
        "sacct -j <bad> -n -X -o nodelist%-256",
        "sacct -j <bad>.0 --format=Reason --noheader",
        "sacct --name=bad -Pn --format=JobID,JobName,TotalCPU,NNodes,NCPUS,MaxRSS,ReqMem",
        "sacct -nu root -o Account%256 | tail -1",
        "sacctmgr -n -s list user root format=account%256",
        "squeue '--format=%i|%T' --states=all --noheader --name gone",
        "scontrol show config | grep -E '^(MinJobAge|GresTypes)'",
        "sinfo -o %P",
        # What people and scripts ask for.
        "squeue -S j -o '%i|%P|%j|%u|%a|%q|%t|%T|%D|%C|%c|%m|%b|%l|%r|%R|%N|%B|%E|%k|%K|%V|%Z'",
        "squeue -S j -o '%.9P %8j %.4u %.2t %.12l %.6D %R'",
        "squeue -S j -O Name:5,State:.10x,UserName,TimeLimit:,ReasonList,tres-per-node,NumTasks",
        "squeue -h -o '%P %t'",
        "squeue -h -r -j <many> -o '%i %K'",
        "squeue -h -t all -j <ok>,<bad>,<gone> -S j -o '%i %t %R'",
        "squeue -h -t PD -p infer -u root -S -j -o %j",
        "squeue -h -w n1 -o %j",
        "squeue -h -j <ok>",
        "squeue -j 99999",
        "squeue -j x",
        f"sacct -X -j {ENDED} -o JobName,Partition,Account,AllocCPUS,State,ExitCode,User | sort",
        "sacct -p -j <bad>,<gone> -o JobID,State,ExitCode,Timelimit,TimelimitRaw,NTasks,QOS,End",
        "sacct -XP -j <wide> -o NNodes,ReqCPUS,ReqMem,ReqTRES,AllocTRES,Start,Submit,WorkDir",
        "sacct -X -j <bad> -o jobname%-8,state%4,nodelist,timelimitraw,reason",
        "sacct -nXP -o JobName | sort",
        "sacct -nXP -s F,CA -S now-1hour -E now -o JobName | sort",
        "sacct -nXP -s R -o JobName",
        "sacct -n -j <bad>.batch -o JobName",
        "sacct -P -j 99999",
        "scontrol show job 99999",
        "scontrol show node x",
        "scontrol show hostnames 'n[1-2],gpu[08-10]'",
        "scontrol show hostlist n1,n2,n3,x01,x02,login,gpu09,gpu10",
        "scancel 99999 <ok>",
        "scancel",
        "sinfo",
        "sinfo -s",
        "sinfo -l",
        "sinfo -N | sort",
        "sinfo -Nl -p train",
        "sinfo -h -t idle -o %N",
        "sinfo -o '%P|%R|%a|%l|%D|%t|%T|%N|%G|%c|%m|%C|%F|%A|%f|%E'",
        "sinfo -O partition,gres,gresused,statelong,nodelist,cpusstate,memory,nodes",
    ],
)
def test_the_text_and_the_exit_code_are_slurms(sides, line):
    real, ours = (side.masked(line) for side in sides)

    assert ours == real


@pytest.mark.parametrize(
    "line", ["squeue -S j -t PD", "squeue -l -j <wide>", "sacct -j <wide>", "sacct -b -j <bad>"]
)
def test_default_layouts_differ_only_in_the_width_of_ids(sides, line):
    real, ours = (re.sub(r"(?m)^(-)+|^ +|( ) +", r"\1\2", side.masked(line)[1]) for side in sides)

    assert ours == real


@pytest.mark.parametrize(
    ("line", "own"),
    [
        ("scontrol show job <a-rather-long-name>", {"Priority", "RunTime", "TRES"}),
        ("scontrol -o show job <bad>", {"Priority", "RunTime", "TRES"}),
        ("scontrol show job <many>", {"Priority"}),
        ("scontrol show job <after>", {"Priority"}),
        ("scontrol show partition train", set()),
        ("scontrol show node n2", {"NodeHostName"}),
    ],
)
def test_each_key_that_scontrol_shows_has_slurms_value_and_order(sides, line, own):
    """This Slurm books no memory, so the TRES of a job that has run lack it."""
    real, ours = (re.findall(r"(\S+?)=(\S*)", side.masked(line)[1]) for side in sides)
    shown = {key for key, _ in ours} - own

    assert len(shown) > 12
    assert [pair for pair in ours if pair[0] in shown] == [p for p in real if p[0] in shown]
