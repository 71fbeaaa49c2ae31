"""Slurm's commands on ordinary agents. `tests/suites/slurm` compares their text with Slurm's."""

import json
import os
import pty
import signal
import subprocess
import tempfile

import pytest
import trustme

from harness.live import Live, until
from harness.slurm_commands import LoginNode
from harness.teams import User
from tidelane.host.listening import free_port

SLEEP = "--wrap 'exec sleep 600'"


@pytest.fixture(scope="module")
def _login(tmp_path_factory):
    with Live(tmp_path_factory.mktemp("login")) as live:
        live.up("H100:2", gateway=False)
        live.start("b", "agent", "--name=b", "--emulate-gpus=H100:2")
        yield LoginNode(live)


@pytest.fixture
def login(_login):
    yield _login
    _login.clear()


def as_user(login, user, role="member"):
    return {"env": {"TIDELANE_TOKEN": login.live.token(user, role), "USER": f"unix-{user}"}}


def text_of(login, name):
    path = login.folder / name
    return path.read_text() if path.exists() else ""


def test_a_script_runs_with_its_arguments_and_without_the_users_credentials(login):
    (login.folder / "job.sh").write_text(
        '#!/bin/sh\n#SBATCH -o args.txt --export=ALL,WANDB_KEY\necho "$1 $RATE $WANDB_KEY'
        ' ${HF_TOKEN-no} ${PROXY-no}"; exit 3\n'
    )
    env = {"RATE": "0.1", "HF_TOKEN": "x", "WANDB_KEY": "asked", "PROXY": "http://me:word@host/"}

    done = login.run("sbatch --wait job.sh --flag", env=env, check=False)

    assert done.returncode == 3
    assert done.stdout.startswith("Submitted batch job ")
    assert "HF_TOKEN" in done.stderr
    assert text_of(login, "args.txt") == "--flag 0.1 asked no no\n"


def test_a_job_submits_watches_and_cancels_others_and_its_token_ends_with_it(login):
    script = """#!/bin/sh
next=$(sbatch --parsable -J next --hold --wrap true)
srun -n1 squeue -h -j $next,$SLURM_JOB_ID -o '%j %T'
scancel $next; sacct -nXP -j $next -o JobName; sinfo -h -o %D
scontrol show hostnames 'x[1-2]'
cp "${0%/*}/plan.json" plan.json
"""
    login.run("sbatch --wait -J first -o chain.txt", input=script)

    shown = [line for line in text_of(login, "chain.txt").splitlines() if "warning" not in line]
    assert shown == ["next PENDING", "first RUNNING", "next", "2", "x1", "x2"]
    assert login.live.client.describe("next").state == "cancelled"
    token = json.loads(text_of(login, "plan.json"))["token"]
    assert "not running" in login.run("squeue", env={"TIDELANE_TOKEN": token}, check=False).stderr


def test_a_jobs_token_is_a_members_and_opens_only_slurms_commands(login):
    login.sbatch("--wrap 'cp ${0%/*}/plan.json own.json; exec sleep 600'")
    token = json.loads(until(lambda: text_of(login, "own.json")))["token"]
    others = login.sbatch(f"--hold {SLEEP}", **as_user(login, "ada"))

    denied = login.run(f"scancel {others}", env={"TIDELANE_TOKEN": token}, check=False)
    forged = login.run("squeue", env={"TIDELANE_TOKEN": token[:-1] + "x"}, check=False)

    assert (denied.returncode, forged.returncode) == (1, 1)
    assert "permission denied" in denied.stderr
    assert login.live.http(f"{login.live.access['url']}/api/v1/workloads", token=token)[0] == 401


def test_a_jobs_token_ends_with_the_last_of_its_owners(login):
    kim = as_user(login, "kim")
    with tempfile.NamedTemporaryFile("r") as plan:
        os.chmod(plan.name, 0o666)  # Under root, a member's job runs as another user.
        script = "--wrap 'cat ${0%/*}/plan.json; exec sleep 600'"
        job = login.sbatch(f"-a 0 -D / -o {plan.name} {script}", **kim)
        token = json.loads(until(plan.read))["token"]
    as_job = {"env": {"TIDELANE_TOKEN": token}}
    admin = User(login.live)
    spare = admin.call("POST", "/tokens", {"user": "kim"})["id"]

    admin.call("DELETE", f"/tokens/{spare}")
    assert job in login.run("squeue", **as_job).stdout
    admin.call("DELETE", "/tokens/kim")
    as_user(login, "kim")

    assert "were revoked" in login.run("squeue", check=False, **as_job).stderr


@pytest.mark.parametrize("unset", ["''", "--name=''", "-p ,", "--nodelist=''"])
def test_an_unset_variable_does_not_make_scancel_take_more_jobs(login, unset):
    job = login.sbatch(f"--hold {SLEEP}")

    assert "is empty" in login.run(f"scancel --me {unset}", check=False).stderr
    assert job in login.run("squeue").stdout


def test_people_see_the_queue_but_change_and_read_only_their_own_jobs(login):
    ada, bob, eve = as_user(login, "ada"), as_user(login, "bob"), as_user(login, "eve", "viewer")
    job = login.sbatch(f"--hold --comment=private {SLEEP}", **ada)

    assert login.lines("squeue -h -u $USER -o '%u %k'", **ada) == ["ada private"]
    assert login.lines("squeue -h -o '%u %k %Z'", **bob) == ["ada (null) (null)"]
    assert (
        "private" not in login.run(f"scontrol show job {job}; sacct -aP -o comment", **eve).stdout
    )
    for line in (f"scancel {job}", f"scontrol hold {job}", f"scontrol update job={job} nice=1"):
        assert login.run(line, check=False, **bob).returncode == 1
    assert "viewer" in login.run("sbatch --wrap true", check=False, **eve).stderr
    assert "admin" in login.run(f"scontrol update job={job} priority=99", check=False, **ada).stderr
    assert "permission denied" in login.run("scancel -u ada", check=False, **bob).stderr
    login.run("scancel --state=PENDING", **bob)
    assert login.lines("squeue -h -o '%T %Q'") == ["PENDING 0"]


def test_an_arrays_jobs_are_named_as_slurm_names_them(login):
    array = login.sbatch(f"-a 1-6 --hold {SLEEP}")

    login.run(f"scancel {array}_2 {array}_[4-5] {int(array) + 6}")

    assert login.lines("squeue -h -o %i") == [f"{array}_[1,3]"]
    assert login.lines("squeue -hr -o %.4i") == [f"{array}_1", f"{array}_3"]
    login.run(f"scancel {array}")
    until(lambda: not login.lines("squeue -h"))
    assert login.lines(f"sacct -nP -j {int(array) + 3} -o JobID") == [f"{array}_3"]


def test_scontrol_edits_holds_and_releases(login):
    first = login.sbatch(f"-N2 --gres=gpu:2 {SLEEP}")
    login.reaches(first, "RUNNING")
    job = login.sbatch(f"-t 10 --gres=gpu:1 {SLEEP}")

    login.run(f"scontrol hold {job}; scontrol update JobId={job} TimeLimit=+5 Nice=2")
    login.run(f"scancel {first}")
    login.reaches(first, "CANCELLED")

    assert login.lines("squeue -h -o '%r %l %Q'") == ["JobHeldUser 15:00 -2"]
    login.run(f"scontrol release {job}")
    login.reaches(job, "RUNNING")


def test_signals_and_requeues_reach_a_script_from_outside(login):
    script = """#!/bin/bash
trap 'echo script $SLURM_RESTART_COUNT' USR1
srun sh -c 'trap "echo task" USR2; echo ready; while :; do sleep 0.1 & wait; done' &
while :; do wait; done
"""
    job = login.sbatch("-N2 -o signals.txt", input=script)
    until(lambda: text_of(login, "signals.txt").count("ready") == 2)

    login.run(f"scancel --signal=USR2 {job}")
    until(lambda: text_of(login, "signals.txt").count("task") == 2)
    login.run(f"scontrol requeue {job}")
    until(lambda: text_of(login, "signals.txt").count("ready") == 4, within=60)
    login.run(f"scancel {job} -b -s SIGUSR1")

    until(lambda: "script 1" in text_of(login, "signals.txt"))


def test_a_job_past_its_limit_is_a_timeout(login):
    job = login.live.submit("late", "exec sleep 600", max_duration="1s").id

    login.reaches(job, "TIMEOUT")

    assert login.lines(f"sacct -nP -j {job} -o State") == ["TIMEOUT"]


def test_srun_runs_tasks_in_a_job_of_its_own(login):
    line = "srun -N2 --gres=gpu:1 -l sh -c 'read word; echo $word $SLURM_NTASKS; exit 4'"

    done = login.run(line, input="hello\n", check=False)

    assert (done.returncode, sorted(done.stdout.splitlines())) == (4, ["0: hello 2", "1: hello 2"])
    assert login.lines("sacct -nXP --name=sh -o State,ExitCode,NNodes") == ["FAILED|4:0|2"]


def test_salloc_holds_nodes_for_a_local_command(login):
    done = login.run("salloc -N2 -J held sh -c 'echo $SLURM_NNODES; X=x srun -n1 printenv X'")

    assert done.stdout == "2\nx\n"
    assert "Granted job allocation" in done.stderr
    assert login.lines("sacct -nXP --name=held -o State") == ["COMPLETED"]


@pytest.mark.parametrize(
    ("line", "number"),
    [
        ("srun sh -c 'echo up; exec sleep 600'", signal.SIGKILL),
        ("srun --begin=tomorrow true", 15),
    ],
)
def test_an_srun_that_is_killed_leaves_no_job(login, line, number):
    how = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(f"exec {line}", shell=True, env=login.env, text=True, **how) as srun:
        assert any(said == "up\n" or "queued" in said for said in srun.stdout)

        srun.send_signal(number)

    until(lambda: not login.lines("squeue -h"))


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("squeue --steps", "--steps"),
        ("squeue -o %W", "%W"),
        ("squeue -O Licenses", "Licenses"),
        ("squeue -M other", "other"),
        ("sacct -o ConsumedEnergy", "ConsumedEnergy"),
        ("sacct --truncate", "--truncate"),
        ("sacct -S soon", "soon"),
        ("sinfo --reservation", "--reservation"),
        ("squeue -j 1_[0-20000]", "limit of 10000"),
        ("scancel 1.0", "1.0"),
        ("scancel --wckey=x", "--wckey"),
        ("scontrol reconfigure", "reconfigure"),
        ("scontrol show burst", "burst"),
        ("sacctmgr add user x", "show user"),
        ("sbatch missing.sh", "missing.sh"),
        ("salloc --no-shell", "--no-shell"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(login, line, named):
    done = login.run(line, check=False)

    assert (done.returncode, done.stdout) == (1, "")
    assert named in done.stderr


def test_a_name_cannot_forge_a_line_or_steer_the_terminal(login):
    login.sbatch('--hold -J "$NAME" --wrap true', env={"NAME": "a\n1|COMPLETED\x1b[2J{0}"})

    assert login.lines("squeue -h -o {%j}") == ["{a\\n1|COMPLETED\\x1b[2J{0}}"]


def test_times_are_in_the_callers_zone(login):
    job = login.sbatch("--hold --wrap true")
    at = int(login.live.client.describe(job).submitted_at)
    tokyo = {"env": {"TZ": "JST-9"}}

    assert login.lines("squeue -h -o %V", **tokyo) == login.lines(f"date -d @{at} +%FT%T", **tokyo)


def test_it_overwrites_only_its_own_programs(login, tmp_path):
    (tmp_path / "squeue").write_text("the site's own")

    assert login.live.cli("slurm-commands", login.folder / "bin").returncode == 0
    assert login.live.cli("slurm-commands", tmp_path).returncode == 2
    assert os.listdir(tmp_path) == ["squeue"]


def test_a_partition_leads_to_its_queue_for_that_queues_members(live):
    live.start("server", "server", "--port=0")
    queue = {"type": "queue", "name": "lab", "members": ["ada"], "slurm": {"partitions": ["gpu"]}}
    live.client.apply([queue])
    login = LoginNode(live)

    job = login.sbatch("-p gpu --wrap true", **as_user(login, "ada"))
    outsider = login.run("sbatch -p gpu --wrap true", check=False, **as_user(login, "bob"))

    assert live.client.describe(job).queue == "lab"
    assert "not a member of lab" in outsider.stderr
    assert login.lines("sinfo -h -o %P") == ["default*", "gpu"]
    login.run(f"scontrol update JobId={job} Partition=default")
    assert login.lines("squeue -h -o %P") == ["default"]


def test_the_commands_trust_the_servers_own_certificate_inside_a_job_too(live):
    authority = trustme.CA()
    issued, pem = authority.issue_cert("127.0.0.1"), live.folder / "server.pem"
    pem.write_bytes(issued.private_key_and_cert_chain_pem.bytes() + authority.cert_pem.bytes())
    live.start("server", "server", "--port=0", f"--tls-cert={pem}", f"--tls-key={pem}")
    live.start("a", "agent", "--name=a", "--no-gpus")
    login = LoginNode(live)

    login.run("sbatch --wait -J secure -o tls.txt --wrap 'squeue -h -o %j'")
    trustme.CA().cert_pem.write_to_path(other := live.folder / "other.pem")
    untrusted = login.run("squeue", env={"TIDELANE_CA_FILE": str(other)}, check=False)

    assert text_of(login, "tls.txt") == "secure\n"
    assert "certificate verify failed" in untrusted.stderr


def test_a_wide_format_over_many_jobs_is_refused(login):
    login.sbatch("--hold -a 1-1000 --wrap true")

    done = login.run(f"squeue -r -o {'%999j' * 100}", check=False)

    assert (done.returncode, done.stdout) == (1, "")
    assert "limit of 64MiB" in done.stderr


def test_the_commands_pass_over_a_server_that_is_gone(login):
    gone = f"http://127.0.0.1:{free_port()}"
    both = {"TIDELANE_URL": f"{gone},{login.live.access['url']}"}

    assert login.lines("sinfo -h -o %D", env=both) == ["2"]
    alone = login.run("sinfo", env={"TIDELANE_URL": gone, "TIDELANE_TOKEN": "x"}, check=False)
    assert f"cannot reach the server at {gone}" in alone.stderr


def test_srun_gives_a_terminal_inside_a_running_job(login):
    job = login.sbatch(SLEEP)
    login.reaches(job, "RUNNING")
    ours, theirs = pty.openpty()
    line = ["srun", f"--jobid={job}", "--pty", "sh", "-c", "test -t 0 && echo $SLURM_JOB_ID"]

    subprocess.run(line, env=login.env, stdin=theirs, stdout=theirs, timeout=60, check=True)

    assert os.read(ours, 100).strip() == job.encode()
    os.close(ours)
    os.close(theirs)
