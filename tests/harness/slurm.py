"""A real Slurm on loopback: one controller, and nodes with eight made-up GPUs each. Needs root."""

import json
import os
import shutil
import socket
import stat
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path
from string import Template

import psutil

import tidelane
from harness.live import until
from tidelane.host.listening import free_port

TESTBED = Path(__file__).parents[2] / "testbeds" / "slurm"
LATER = TESTBED.parents[1] / ".testbeds/slurm-24.11"
FREEZER = Path("/sys/fs/cgroup/freezer")
PILOT_USER = "tidelane-pilot"
TUNED = ("SchedulerParameters=batch_sched_delay=0", "KillWait=1")


def missing():
    """Why it cannot run here, or nothing."""
    if os.getuid() != 0:
        return "Slurm's daemons need root"
    return "" if Path("/usr/sbin/slurmctld").exists() else "run testbeds/slurm/install"


class Slurm:
    def __init__(self, nodes=2, settings=TUNED, cred_expire=5, later=None, node="", cgroups=False):
        """A job that Slurm requeues waits out `cred_expire`, which is 120 s by default.

        `later` takes Slurm 24.11, `node` adds to each node's line, and `cgroups` tracks processes
        by a cgroup of this cluster's own, which is all that its nodes see of the freezer.
        """
        # Not under pytest's folder, which is closed to the user who runs the pilots.
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-"))
        self.nodes = [f"n{number}" for number in range(1, nodes + 1)]
        self.env = {"SLURM_CONF": str(self.folder / "slurm.conf")}
        self._settings, self._cred_expire, self._port = settings, cred_expire, free_port()
        self._daemons, self._node = {}, node
        self._later = bool(os.environ.get("TIDELANE_LATER_SLURM")) if later is None else later
        self._cgroup = FREEZER / self.folder.name if cgroups else None
        if self._later:
            self.env["PATH"] = f"{LATER}/bin:{os.environ['PATH']}"

    def __enter__(self):
        try:
            self._configure()
            munge = self.folder / "munge"
            files = (f"--{name}-file={munge / name}" for name in ("key", "pid", "seed"))
            self._start("munged", "munged", "--foreground", f"--socket={munge}/socket", *files)
            until((munge / "socket").exists)
            self.start_controller()
            for node in self.nodes:
                self._start_node(node)
            until(self.is_idle, within=60)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        try:
            if self.nodes[-1] in self._daemons:
                self.clear()
        finally:
            for name in reversed(list(self._daemons)):
                self._stop(name)
            for cgroup, _, _ in os.walk(self._cgroup, topdown=False) if self._cgroup else ():
                until(lambda path=Path(cgroup): not (path / "cgroup.procs").read_text())
                os.rmdir(cgroup)
            shutil.rmtree(self.folder, ignore_errors=True)

    def run(self, *command, input=None, check=True):
        done = subprocess.run(
            list(map(str, command)),
            env=os.environ | self.env,
            cwd=self.folder,
            input=input or "",
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        assert not (check and done.returncode), done.stderr
        return done

    def program(self, name):
        return shutil.which(name, path=self.env.get("PATH", os.defpath))

    def queue(self, fields="%i", *filters):
        return self.run("squeue", "--noheader", f"--format={fields}", *filters).stdout.splitlines()

    def is_idle(self):
        states = self.run("sinfo", "--noheader", "--Node", "--partition=train", "--format=%t")
        return states.stdout.split() == ["idle"] * len(self.nodes)

    def clear(self):
        self.start_controller()
        if jobs := self.queue("%A"):
            self.run("scancel", *jobs, check=False)
        until(lambda: not self.queue(), within=60)

    def start_controller(self):
        if "controller" not in self._daemons:
            self._start("controller", "slurmctld", "-D", "-i")
            until(lambda: _listens(self._port))

    def stop_controller(self):
        self._stop("controller")

    def login_node(self):
        """Start an SSH server, and return the `ssh` arguments that log the ordinary user in."""
        folder, port = self.folder / "ssh", free_port()
        folder.mkdir()
        for key in ("host", "user"):
            self.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
        (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
        (folder / "config").write_text(
            f"Host login\n HostName 127.0.0.1\n Port {port}\n User {PILOT_USER}\n"
            f" IdentityFile {folder}/user\n IdentitiesOnly yes\n IdentityAgent none\n"
            f" UserKnownHostsFile {folder}/known\n"
        )
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nPidFile none\n"
            f"AuthorizedKeysFile {folder}/user.pub\nStrictModes no\nPasswordAuthentication no\n"
            f"AllowUsers {PILOT_USER}\nSetEnv {' '.join(map('='.join, self.env.items()))}\n"
        )
        self._start(f"sshd-{port}", "sshd", "-D", "-e", "-f", str(folder / "sshd_config"))
        until(lambda: _listens(port))
        return ["-F", str(folder / "config"), "login"]

    def rest_api(self):
        """Start slurmrestd, and return its port and the headers that sign a request."""
        port, env = free_port(), {"SLURM_JWT": "daemon"}
        arguments = ("-a", "rest_auth/jwt", "-s", "v0.0.38", f"127.0.0.1:{port}")
        account = {"user": PILOT_USER, "group": PILOT_USER, "extra_groups": []}
        self._start("rest", "slurmrestd", *arguments, env=env, **account)
        until(lambda: _listens(port))
        token = self.run("scontrol", "token", "lifespan=7200").stdout.strip().partition("=")[2]
        return port, {"X-SLURM-USER-NAME": "root", "X-SLURM-USER-TOKEN": token}

    def public_python(self):
        """This Python with its packages, for a user who may be barred from where they lie."""
        base = self._exposed(Path(sys.base_prefix), "site-packages")
        packages = (Path(tidelane.__file__).parents[1], Path(sysconfig.get_path("purelib")))
        path = ":".join(str(self._exposed(folder, "torch*", "nvidia")) for folder in packages)
        program = self.folder / "python"
        program.write_text(
            f"#!/bin/sh\nexport PYTHONPATH={path} LD_LIBRARY_PATH={base}/lib\n"
            f'exec {base}/bin/python3.{sys.version_info.minor} "$@"\n'
        )
        program.chmod(0o755)
        return str(program)

    def _exposed(self, folder, *unneeded):
        if all(part.stat().st_mode & stat.S_IXOTH for part in (folder, *folder.parents)):
            return folder
        copy = self.folder / f"copy-of-{folder.name}"
        skipped = shutil.ignore_patterns("test", "*.a", "*.opt-?.pyc", *unneeded)
        return shutil.copytree(folder, copy, symlinks=True, ignore=skipped)

    def _configure(self):
        host = socket.gethostname().partition(".")[0]
        self.folder.chmod(0o755)
        for name in ("munge", "state", "dev", *(f"spool/{node}" for node in self.nodes)):
            (self.folder / name).mkdir(parents=True)
        for key in (self.folder / "munge/key", self.folder / "state/jwt.key"):
            key.touch(0o600)
            key.write_bytes(os.urandom(128))
        blanks = {"host": host, "port": self._port, "cred_expire": self._cred_expire}
        template = Template((TESTBED / "slurm.conf").read_text())
        conf, gres = [template.substitute(blanks, folder=self.folder), *self._settings], []
        conf += [f"PluginDir={LATER}/plugins"] if self._later else []
        conf += ["ProctrackType=proctrack/cgroup"] if self._cgroup else []
        (self.folder / "cgroup/freezer").mkdir(parents=True)
        plugin = "disabled" if self._later and not self._cgroup else "cgroup/v1"
        (self.folder / "cgroup.conf").write_text(
            f"CgroupPlugin={plugin}\nCgroupMountpoint={self.folder}/cgroup\n"
        )
        for node in self.nodes:
            for index in range(8):
                os.mknod(self.folder / f"dev/{node}-{index}", stat.S_IFCHR, os.makedev(1, 3))
            gres.append(f"NodeName={node} Name=gpu Type=h100 File={self.folder}/dev/{node}-[0-7]")
            conf.append(
                f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()} "
                f"CPUs=32 RealMemory=64000 Gres=gpu:h100:8 {self._node}"
            )
        leaves = [f"SwitchName=leaf-{node} Nodes={node}" for node in self.nodes]
        spine = f"SwitchName=spine-1 Switches={','.join(f'leaf-{node}' for node in self.nodes)}"
        for name, lines in (("slurm", conf), ("gres", gres), ("topology", [*leaves, spine])):
            (self.folder / f"{name}.conf").write_text("\n".join(lines) + "\n")

    def _start_node(self, node):
        arguments = ["-D", "-N", node, *([f"-d{LATER}/bin/slurmstepd"] if self._later else [])]
        wrapper = []
        if self._cgroup:
            self._cgroup.mkdir(exist_ok=True)
            enter = (
                f"echo $$ > {self._cgroup}/cgroup.procs; "
                f"mount --bind {self._cgroup} {self.folder}/cgroup/freezer; "
                'exec unshare --cgroup "$@"'
            )
            wrapper = ["unshare", "--mount", "sh", "-ec", enter, "sh"]
        self._start(node, "slurmd", *arguments, wrapper=wrapper)

    def _start(self, name, program, *arguments, env=None, wrapper=(), **account):
        later = LATER / "bin" / program
        path = later if self._later and later.exists() else f"/usr/sbin/{program}"
        with (self.folder / f"{name}.log").open("a") as log:
            self._daemons[name] = subprocess.Popen(
                [*wrapper, path, *arguments],
                env=os.environ | self.env | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **account,
            )

    def _stop(self, name):
        daemon = psutil.Process(self._daemons[name].pid)
        processes = [daemon, *daemon.children(recursive=True)]
        daemon.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._daemons[name].wait(10)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._daemons.pop(name).wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def add_pool(live, **fields):
    spec = {"type": "pool", "name": "hpc", "provider": "slurm", "gpu": "H100:2", "nodes": "0..2"}
    live.client.apply([{**spec, "emulate_gpus": True, **fields}])


def pool_view(live, name="hpc"):
    pools = json.loads(live.http(f"{live.access['url']}/api/v1/pools")[1])
    return next(pool for pool in pools if pool["name"] == name)
