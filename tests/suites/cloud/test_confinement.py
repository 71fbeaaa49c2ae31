"""What an agent run as root does: owners' users, limits, and containers through real Podman."""

import json
import os
import pwd
import shutil
import stat
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import tidelane
from harness.forwarding import forwarding
from harness.live import Live, is_gone, is_stopped, until
from harness.teams import User
from tidelane.agent import containers
from tidelane.host.listening import free_port
from tidelane.model.protocol import Launch, LaunchSpec

IMAGE = "localhost/tidelane-test"
CONTAINERS_CONF = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
tmp_dir = "{folder}/tmp"
"""
STORAGE_CONF = '[storage]\ndriver = "vfs"\ngraphroot = "{folder}/images"\nrunroot = "{folder}/run"'
SPIN = "trap 'echo saved; exit 0' TERM; echo up; while true; do sleep 0.05; done # {}"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    assert os.geteuid() == 0, "these tests need root"
    # Podman refuses a long path for its sockets.
    with tempfile.TemporaryDirectory() as folder, Live(tmp_path_factory.mktemp("host")) as live:
        for name, text in (("CONF", CONTAINERS_CONF), ("STORAGE_CONF", STORAGE_CONF)):
            Path(folder, name).write_text(text.format(folder=folder))
            live.env[f"CONTAINERS_{name}"] = f"{folder}/{name}"
        _build_image(live)
        live.env["AGENTS_SECRET"] = "hush"
        yield live.up()
        for workload in live.client.workloads():
            live.client.cancel(workload.id)
        until(lambda: not live.client.workloads(), 60)
        until(lambda: podman(live, "ps", "--all", "--quiet") == "", 60)


def _build_image(live):
    busybox = shutil.which("busybox")
    with tarfile.open(archive := live.folder / "image.tar", "w") as image:
        image.add(busybox, "bin/busybox")
        for name in ("sh", "sleep", "id", "cat", "httpd", "touch"):
            link = tarfile.TarInfo(f"bin/{name}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            image.addfile(link)
    podman(live, "import", "--change=ENV PATH=/bin", archive, IMAGE)


def podman(live, *arguments):
    return subprocess.check_output(["podman", *arguments], env=live.env, text=True)


def run_as(live, owner, run, **fields):
    client = tidelane.Client(live.access["url"], live.token(owner)) if owner else live.client
    job = client.wait(client.submit({"name": "probe", "run": run, **fields}).id, timeout=120)
    return job, b"".join(client.logs(job.id)).decode()


def shell_of(mark):
    """The shell whose line has the mark. Until its exec, each of its children has that line too."""

    def shells():
        found = (process.info for process in psutil.process_iter(["pid", "ppid", "cmdline"]))
        parents = {
            each["pid"]: each["ppid"]
            for each in found
            if (line := each["cmdline"]) and line[0] == "/bin/sh" and line[-1].endswith(mark)
        }
        return [pid for pid, parent in parents.items() if parent not in parents]

    return until(shells)[0]


def test_only_a_root_owners_job_runs_as_root(host):
    ids = {owner: int(run_as(host, owner, "id -u")[1]) for owner in ("root", "daemon", "ada", "bo")}

    assert ids["root"] == 0
    assert ids["daemon"] == pwd.getpwnam("daemon").pw_uid
    assert len(set(ids.values())) == 4


def test_a_job_gets_neither_roots_folders_nor_its_variables_but_can_report_a_checkpoint(host):
    line = 'echo "[$AGENTS_SECRET]"; ls; touch ~/notes "$TIDELANE_SAVED" && echo $HOME'

    job, log = run_as(host, "ada", line, workdir=str(host.folder))

    remark, secret, home = log.splitlines()
    assert (job.state, secret) == ("succeeded", "[]")
    assert "may not enter" in remark
    until(lambda: not Path(home).parent.exists())


def test_a_container_has_its_data_mounted_read_only(host):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        Path(folder, "words").write_text("corpus\n")
        host.client.apply([{"type": "dataset", "name": "c4", "size": "1M", "sources": folder}])
        line = "cd $TIDELANE_DATA_C4; cat words; touch words"

        _, log = run_as(host, "ada", line, image=IMAGE, data="c4")

    assert "corpus" in log
    assert "Read-only file system" in log


def test_a_job_is_killed_at_the_memory_that_it_booked(host):
    job, _ = run_as(
        host, "ada", "head -c 200000000 /dev/zero | tail -n 1 >/dev/null", memory="32MiB"
    )

    assert job.state == "failed"
    assert "more memory than it asked for" in job.reason


def test_a_job_is_held_to_the_cpu_that_it_booked(host):
    _, log = run_as(
        host, "ada", ["bash", "-c", "TIMEFORMAT=%P; time timeout 2 yes >/dev/null"], cpu=0.02
    )

    assert float(log) < 5


def test_a_container_runs_as_its_owner_with_its_variables_and_exit_code(host):
    line = 'id -u; echo "$GREETING $CUDA_VISIBLE_DEVICES"; touch "$TIDELANE_SAVED"; exit 3'

    job, log = run_as(host, "daemon", line, image=IMAGE, gpu=1, env={"GREETING": "a b"})

    assert (job.exit_code, log) == (3, f"{pwd.getpwnam('daemon').pw_uid}\na b 0\n")


def test_a_container_cannot_mount_what_its_owner_could_not_reach(host):
    client = tidelane.Client(host.access["url"], host.token("ada"))

    client.submit({"name": "peek", "image": IMAGE, "run": "true", "volumes": f"{host.home}:/x"})

    until(lambda: "ada may not reach" in client.describe("peek").reason)
    client.cancel("peek")


def test_a_container_is_paused_adopted_thawed_by_its_shim_and_stopped_with_grace(host):
    host.submit("train", SPIN.format("one"), image=IMAGE, gpu=2)
    until(lambda: "up" in host.log("train"), 90)
    shell = shell_of("# one")

    host.client.pause("train")
    until(lambda: is_stopped(shell))
    host.kill("a")
    until(lambda: not is_stopped(shell))
    host.start("a")
    until(lambda: is_stopped(shell))
    host.client.resume("train")
    host.submit("urgent", "true", gpu=2, priority=9)

    host.reaches("urgent", "succeeded", 90)
    until(lambda: "saved" in host.log("train"))
    host.client.cancel("train")


def test_what_exec_starts_in_a_container_is_its_owners_and_is_paused_and_ended_with_it(host):
    ada = User(host, "ada")
    ada.submit("work", "echo up; sleep 600", image=IMAGE, env={"WORD": "hello"}, grace="1s")
    until(lambda: "up" in ada.log("work"), 90)
    line = f'[ "$(id -u)" != 0 ] && echo "$WORD"; {SPIN.format("three")}'
    command = [sys.executable, "-m", "tidelane", "exec", "work", "--", "/bin/sh", "-c", line]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=host.env | ada.env, **streams) as visit:
        try:
            assert visit.stdout.readline() == b"hello\n"
            shell = shell_of("# three")

            ada.client.pause("work")
            until(lambda: is_stopped(shell))
            ada.client.resume("work")
            until(lambda: not is_stopped(shell))
        finally:
            ada.client.cancel("work")
    until(lambda: is_gone(shell))


def test_a_container_is_offloaded_for_urgent_work_and_goes_on_afterwards(host):
    host.submit("parked", SPIN.format("four"), image=IMAGE, gpu=1, offload="driver")
    until(lambda: "up" in host.log("parked"), 90)
    shell = shell_of("# four")
    host.sleeper("other", gpu=1, priority=9)

    host.sleeper("pressing", gpu=1, priority=5)
    assert (host.client.describe("parked").state, is_stopped(shell)) == ("offloaded", True)
    host.client.cancel("pressing")

    assert host.reaches("parked", "running").restarts == 0
    assert not is_stopped(shell)
    host.client.cancel("parked")
    host.client.cancel("other")


def test_a_request_pauses_the_container_that_shares_its_gpu(host):
    url = host.serve(gpu=2, gpu_memory="20GiB", replicas=1)
    host.submit("tide", SPIN.format("two"), image=IMAGE, gpu=1, gpu_memory="20GiB")
    until(lambda: "up" in host.log("tide"), 90)
    shell = shell_of("# two")

    with ThreadPoolExecutor() as threads:
        until(lambda: threads.submit(host.http, f"{url}/?sleep=0.3") and is_stopped(shell))
        threads.shutdown(cancel_futures=True)

    until(lambda: not is_stopped(shell))
    assert host.client.describe("tide").restarts == 0


@pytest.mark.parametrize("fields", [{}, {"image": IMAGE}], ids=["process", "container"])
def test_an_owner_with_no_folder_to_write_in_keeps_checkpoints_over_a_restart(host, fields):
    run = 'cd "$TIDELANE_CHECKPOINT_DIR"; [ -e own ] || { touch own; exit 1; }; echo "$PWD"'

    job, log = run_as(host, "stranger", run, retries=1, **fields)

    assert job.state == "succeeded", log
    folder = Path(log.split()[-1])
    assert folder.stat().st_uid == (folder / "own").stat().st_uid != 0
    (folder / "own").unlink()
    folder.rmdir()


def test_a_container_outlives_a_save_below_its_shell_and_a_pipe(host):
    saver = "trap 'sleep 0.5; echo saved; exit' TERM; echo up; sleep 600 & wait"
    job = host.submit("piped", 'sh -c "$SAVER" | cat; echo on', image=IMAGE, env={"SAVER": saver})
    until(lambda: "up" in host.log(job.id), 120)
    until(lambda: any(path.read_text() for path in host.home.glob(f"**/{job.id}-*/guest")))

    host.client.cancel(job.id)

    host.reaches(job.id, "cancelled")
    assert host.log(job.id).split() == ["up", "saved"]


def test_a_container_has_shared_memory_and_the_agents_memlock_limit(host):
    _, log = run_as(host, None, "ulimit -l; cat /proc/mounts", image=IMAGE, memory="512MiB")
    assert log.startswith(subprocess.check_output("ulimit -l", shell=True, text=True))
    assert "size=524288k" in next(line for line in log.splitlines() if " /dev/shm " in line)


def test_a_container_gets_rdma_devices_no_selinux_label_and_the_admins_flags(
    host, tmp_path, monkeypatch
):
    """The devices have the numbers of /dev/null, under the names of an adapter's."""
    for name in ("uverbs0", "rdma_cm", "umad0"):
        os.mknod(tmp_path / name, stat.S_IFCHR | 0o666, os.makedev(1, 3))
    monkeypatch.setattr(containers, "RDMA_FOLDER", tmp_path, raising=False)
    monkeypatch.setenv("TIDELANE_CONTAINER_FLAGS", "--env 'SITE=a b'")
    line = f'cd {tmp_path} && cat uverbs0 rdma_cm && echo * "$SITE"'
    launch = Launch("j", "j", "root", ("sh", "-c", line), {}, None, (), 0, spec=LaunchSpec(IMAGE))
    run = containers.run_command(
        "podman", tmp_path, launch, {}, account=None, own_folders=[], workdir=None, memory_mib=0
    )

    try:
        assert podman(host, *run[1:]) == "rdma_cm uverbs0 a b\n"
        options = "--format={{.HostConfig.SecurityOpt}}"
        assert "label=disable" in podman(host, "inspect", options, containers.name_of(tmp_path))
    finally:
        podman(host, *containers.remove_command("podman", tmp_path)[1:])


def test_a_script_with_srun_container_image_runs_in_that_image(host):
    """The image has only BusyBox, so the node lends it Python."""
    tops = (sys.base_prefix, "/usr", "/lib", "/lib64")
    mounts = ",".join(f"{top}:{top}:ro" for top in dict.fromkeys(tops) if os.path.exists(top))
    python = f"PATH=/bin:{sys.base_prefix}/bin"
    script = f"""#!/bin/sh
IMAGE={IMAGE.replace("/", "#")}
srun -n2 --container-image=$IMAGE --container-mounts={mounts} sh -c '[ -e /bin/httpd ] && echo in'
srun --container-image=$(echo other) true
"""
    spec = json.loads(host.cli("sbatch", "--dry-run", "--json", "-n2", input=script).stdout)

    _, log = run_as(host, None, **spec | {"setup": f"export {python}"})

    assert log.startswith("in\nin\nsrun: --container-image: a step has the image of its job")


def test_a_container_is_copied_into_and_forwarded_to_and_keeps_its_outputs(host, tmp_path):
    ada, port = User(host, "ada"), free_port()
    (tmp_path / "code").mkdir()
    (tmp_path / "page").write_text("from the laptop")
    serve = f"echo up; exec httpd -f -p 127.0.0.1:{port}"
    place = ("--upload", f"--workdir={tmp_path}/code", "--output=page")
    host.cli("run", "-d", "--name=web", f"--image={IMAGE}", *place, serve, env=ada.env)
    until(lambda: "up" in ada.log("web"), 90)

    assert host.cli("cp", tmp_path / "page", "web:", env=ada.env).stderr == ""
    with forwarding(host, "web", port, ada.env) as (connection, _):
        connection.sendall(b"GET /page HTTP/1.0\r\n\r\n")
        assert connection.makefile("rb").read().endswith(b"from the laptop")
    ada.client.cancel("web")
    ada.client.wait("web")

    assert b"from the laptop" in ada.get("/workloads/web/outputs", answer=bytes)
