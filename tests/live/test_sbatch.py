"""Slurm scripts on ordinary agents, with no Slurm anywhere."""

import json

import pytest

from harness.live import Live, until


@pytest.fixture(scope="module")
def _pair(tmp_path_factory):
    with Live(tmp_path_factory.mktemp("sbatch")) as live:
        live.up("H100:4", gateway=False)
        live.start("b", "agent", "--name=b", "--emulate-gpus=H100:4")
        yield live


@pytest.fixture
def pair(_pair):
    yield _pair
    for workload in _pair.client.workloads():
        _pair.client.cancel(workload.id)
    until(lambda: not _pair.client.workloads())


def sbatch(live, script, *options, env=None):
    done = live.cli("sbatch", "--parsable", *options, input=f"#!/bin/bash\n{script}\n", env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def output(live, name):
    path = live.folder / name
    return path.read_text() if path.exists() else ""


def test_the_script_runs_once_and_srun_runs_on_every_node(pair):
    job = sbatch(
        pair,
        """#SBATCH -J ddp -N2 --ntasks-per-node=2 --gpus-per-task=2 -o logs/%x-%j.out -e err.txt
echo "$SLURM_JOB_NAME $((SLURM_JOB_ID)) $SLURM_NTASKS $SLURM_TASKS_PER_NODE $RATE ${HF_TOKEN-no}"
export HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n1)
srun --label sh -c 'echo $SLURM_LOCALID $NODE_RANK $CUDA_VISIBLE_DEVICES $HEAD' | sort
echo hello | srun -N2 -n2 cat
srun -n1 sh -c 'echo oops >&2; exit 3'""",
        env={"RATE": "0.1", "HF_TOKEN": "secret"},
    )

    assert pair.client.wait(job).exit_code == 3
    assert output(pair, f"logs/ddp-{job}.out").splitlines() == [
        f"ddp {job} 4 2(x2) 0.1 no",
        "0: 0 0 0,1 127.0.0.1",
        "1: 1 0 2,3 127.0.0.1",
        "2: 0 1 0,1 127.0.0.1",
        "3: 1 1 2,3 127.0.0.1",
        "hello",
        "hello",
    ]
    assert output(pair, "err.txt") == "oops\n"
    assert "hello" in until(lambda: "oops" in pair.log(job) and pair.log(job))


def test_steps_side_by_side_get_gpus_of_their_own_and_a_bad_one_ends_the_rest(pair):
    job = sbatch(
        pair,
        """#SBATCH -N2 --gres=gpu:2 -o steps.txt
for step in 1 2 3 4; do
    srun -N1 -n1 --gpus=1 sh -c 'touch seat-$SLURMD_NODENAME-$CUDA_VISIBLE_DEVICES
        until [ $(ls seat-* | wc -l) = 4 ]; do sleep 0.05; done' &
done
wait
srun -N3 -n3 true || srun --bcast true || srun no-such-program
srun --kill-on-bad-exit sh -c '[ $SLURM_PROCID = 0 ] && exec sleep 600; exit 7'""",
    )

    assert pair.client.wait(job, timeout=90).exit_code == 7
    assert len(list(pair.folder.glob("seat-[ab]-[0-3]"))) == 4
    assert output(pair, "steps.txt").splitlines()[:3] == [
        "srun: it needs 3 nodes, and the job has 2 to give.",
        "srun: --bcast: files are not copied to the nodes. Use a shared folder.",
        "srun: no-such-program: No such file or directory",
    ]


def test_tasks_on_every_node_have_slurms_commands_and_the_scripts_functions(pair):
    job = sbatch(
        pair,
        """#SBATCH -N2 -o inside.txt
hosts() { [[ $(type -P scontrol) = */tidelane-* ]] && scontrol show hostnames | wc -l; }
export -f hosts
srun bash -c hosts
PATH=/opt/env/bin:$PATH srun bash -c 'type -P srun' | sort -u | wc -l
SLURM_NTASKS=3 srun echo task
srun --gpu-bind=closest true
srun -m cyclic true || srun --lable true""",
    )

    assert pair.client.wait(job, timeout=60).exit_code == 1
    assert output(pair, "inside.txt").splitlines() == [
        *["2"] * 3,
        *["task"] * 3,
        "srun: warning: ignoring --gpu-bind.",
        "srun: --distribution: tasks are numbered node by node. Write block.",
        "srun: there is no option --lable. Did you mean --label?",
    ]


def test_the_submitters_shell_functions_reach_the_script_and_its_tasks(pair):
    script = "#SBATCH -N2 -o modules.txt\nmodule load; srun bash -c 'module list'"
    job = sbatch(pair, script, env={"BASH_FUNC_module%%": "() { echo $1\n}"})

    assert pair.client.wait(job, timeout=60).exit_code == 0
    assert output(pair, "modules.txt") == "load\nlist\nlist\n"


def test_a_task_on_another_node_can_requeue_the_job(pair):
    job = sbatch(
        pair,
        """#SBATCH -N2 -o by-task.txt
[ "$SLURM_RESTART_COUNT" = 1 ] && { echo resumed; exit; }
srun -r1 -n1 bash -c '[[ $(type -P scontrol) = */tidelane-*/bin/scontrol ]] &&
    scontrol requeue $SLURM_JOB_ID && sleep 600'""",
    )

    assert pair.client.wait(job, timeout=60).state == "succeeded"
    assert output(pair, "by-task.txt").endswith("resumed\n")


def test_waiting_for_an_array_returns_its_highest_exit_code(pair):
    done = pair.cli("sbatch", "--wait", "--array=1,5,0", "--wrap=exit $SLURM_ARRAY_TASK_ID")

    assert done.returncode == 5


def test_a_sparse_array_runs_each_index_and_a_dependent_waits_for_all(pair):
    array = sbatch(pair, "echo $SLURM_ARRAY_TASK_ID of $SLURM_ARRAY_TASK_COUNT", "-a", "3,5-9:4%2")

    last = pair.cli(
        "sbatch", "--wait", "-o", "all.txt", f"-dafterok:{array}", f"--wrap=cat slurm-{array}_*.out"
    )

    assert last.returncode == 0, last.stderr
    assert last.stdout.startswith("Submitted batch job ")
    assert output(pair, "all.txt") == "3 of 3\n5 of 3\n9 of 3\n"


def test_a_script_that_is_warned_of_its_time_limit_can_requeue_itself(pair):
    job = sbatch(
        pair,
        """#SBATCH --time=1 --signal=B:USR1@59 --requeue -o again.txt
trap 'echo saving; scontrol requeue $SLURM_JOB_ID' USR1
[ "$SLURM_RESTART_COUNT" = 1 ] && { echo resumed; exit; }
sleep 600 & wait; sleep 600""",
    )

    assert pair.client.wait(job, timeout=60).state == "succeeded"
    assert output(pair, "again.txt") == "saving\nresumed\n"


def test_an_evicted_scripts_tasks_get_their_grace_and_no_requeue_then_fails_it(pair):
    job = sbatch(
        pair,
        """#SBATCH -N2 --gpus=8 --no-requeue -o evicted.txt
srun sh -c 'trap "sleep 0.3; touch saved-$SLURM_PROCID; exit" TERM; echo up; sleep 600 & wait'""",
    )
    until(lambda: output(pair, "evicted.txt") == "up\nup\n")

    pair.submit("urgent", "true", gpu=4, priority=1)

    assert pair.client.wait(job, timeout=60).state == "failed"
    assert {path.name for path in pair.folder.glob("saved-*")} == {"saved-0", "saved-1"}
    until(lambda: "--no-requeue forbids" in pair.log(job))


def test_a_script_runs_on_the_nodes_that_it_names(pair):
    jobs = [sbatch(pair, "echo $SLURMD_NODENAME", flag) for flag in ("-wb", "-xb", "-xa", "-wa")]

    assert [pair.client.wait(job).state for job in jobs] == ["succeeded"] * 4
    assert "".join(output(pair, f"slurm-{job}.out") for job in jobs) == "b\na\nb\na\n"


def test_an_exclusive_script_has_every_gpu_and_shares_with_nothing(pair):
    pair.sleeper("before", node_list="a")
    job = sbatch(pair, "echo $CUDA_VISIBLE_DEVICES; sleep 600", "--exclusive", "-N2")
    assert "needs 2 nodes with no other work" in pair.client.describe(job).reason

    pair.client.cancel("before")
    until(lambda: output(pair, f"slurm-{job}.out") == "0,1,2,3\n")

    assert pair.submit("after", "true").state == "pending"


SAVES_ON_USR1 = """#SBATCH -N2 --gpus=8 --signal=USR1@90 -o noticed-%j.txt
[ "$SLURM_RESTART_COUNT" = 1 ] && { echo resumed; exit; }
srun bash -c 'trap "echo saved; exit 0" USR1; echo up; while :; do sleep 0.1; done' 2>/dev/null"""


def test_an_evicted_script_gets_its_signal_and_runs_again_though_it_exits_well(pair):
    job = sbatch(pair, SAVES_ON_USR1)
    until(lambda: output(pair, f"noticed-{job}.txt") == "up\nup\n")

    pair.submit("urgent", "true", gpu=4, priority=1)

    assert pair.client.wait(job, timeout=60).state == "succeeded"
    assert output(pair, f"noticed-{job}.txt").split() == ["up", "up", "saved", "saved", "resumed"]


def test_a_cancelled_script_does_not_get_its_signal(pair):
    job = sbatch(pair, SAVES_ON_USR1)
    until(lambda: output(pair, f"noticed-{job}.txt") == "up\nup\n")

    pair.client.cancel(job)

    assert pair.client.wait(job, timeout=60).state == "cancelled"
    assert "saved" not in output(pair, f"noticed-{job}.txt")


def test_sigterm_follows_a_signal_that_is_not_acted_on(pair):
    script = "#!/bin/bash\ntrap '' USR1; trap 'echo term; exit' TERM; echo up; sleep 600 & wait"
    slurm = {"signal": {"name": "USR1", "to": "script"}, "output": "deaf.txt"}
    pair.submit("deaf", script, gpu=4, nodes=2, grace="4s", slurm=slurm)
    until(lambda: output(pair, "deaf.txt") == "up\n")

    pair.submit("urgent", "sleep 600", gpu=4, priority=1)

    until(lambda: output(pair, "deaf.txt") == "up\nterm\n")


def test_a_singleton_waits_for_its_namesake(pair):
    first = sbatch(pair, "sleep 600", "-J", "once", "-d", "singleton")
    second = sbatch(pair, "true", "-J", "once", "-d", "singleton")

    assert pair.client.describe(second).spec["after_any"] == [first]


def test_a_flag_after_the_script_is_the_scripts_and_is_pointed_out(live):
    dry = live.cli("sbatch", "--dry-run", "-", "--json", input="#!/bin/sh\n")

    assert dry.stderr.startswith("warning: --json goes to the script.")
    assert "--json" in dry.stdout


def test_a_dry_run_needs_no_server_and_prints_a_valid_spec(live):
    script = "#!/bin/sh\n#SBATCH --tmp=1G -t 90 --gres=gpu:2\ntrue\n"

    dry = live.cli("sbatch", "--dry-run", "--time=2:00:00", input=script)

    assert dry.stderr == "warning: ignoring --tmp.\n"
    assert "max_duration: 2h\n" in dry.stdout
    assert live.cli("validate", "-f", "-", input=dry.stdout).returncode == 0
    assert json.loads(live.cli("sbatch", "--dry-run", "--json", input=script).stdout)["gpu"] == 2
