"""Servers, two nodes and a gateway, each a host with its own network namespace and a small disk.

This changes mounts and networks freely, so it runs only inside `sandbox`.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

import tidelane
from harness.chaos.plan import NODES, SERVERS
from harness.live import until
from harness.postgres import Postgres

DISKS = Path("/run/disks")
BRIDGE = "10.0.0.1"
"""The address of the users and of PostgreSQL."""
START_S = 120
SHIM_MODULES = {"tidelane.agent.shim", "tidelane.agent.keeper"}
"""The second is that of earlier releases."""


class Supervisors(NamedTuple):
    shims: list
    forkers: list


def run(line):
    subprocess.run(line.split(), check=True)


class Database(Postgres):
    def start(self):
        (self.folder / "data/pg_hba.conf").write_text("host all all all trust\n")
        options = f"-p {self.port} -h 127.0.0.1,{BRIDGE} -k {self.folder}"
        self._run("pg_ctl", "start", "--wait", "--log", self.folder / "log", "--options", options)


class Daemon:
    """One that exits by itself is started again, as systemd would do."""

    def __init__(self, command, env, log):
        self._command, self._env, self.log = command, env, log
        self.lock = threading.Lock()
        """Held by a fault, for as long as it lasts."""
        self.start()

    def start(self):
        with self.log.open("a") as log:
            print(f"--- started at {time.time():.3f}", file=log, flush=True)
            self.process = subprocess.Popen(self._command, env=self._env, stdout=log, stderr=log)

    def is_ready(self):
        return "ready" in self.log.read_text().rpartition("--- started")[2].lower()

    def restart_if_exited(self):
        if not self.lock.acquire(blocking=False):
            return False
        if exited := self.process.poll() is not None:
            self.start()
        self.lock.release()
        return exited


class Cluster:
    def __init__(self, folder, database, source):
        self.folder, self.servers = folder, SERVERS[database]
        hosts = (*self.servers, *NODES, "gateway")
        self.addresses = {host: f"10.0.0.{number}" for number, host in enumerate(hosts, 2)}
        self.url = ",".join(f"http://{self.addresses[host]}:7420" for host in self.servers)
        self.gateway_url = f"http://{self.addresses['gateway']}:7421"
        self.logs = DISKS / "server1/logs"
        self.daemons, self.exits = {}, Counter()
        self._env = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": source,
            "SSL_CERT_FILE": os.devnull,
            "OPENBLAS_NUM_THREADS": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self._make_hosts()
        self._start_servers(database)
        self._start_the_rest()
        threading.Thread(target=self._supervise, daemon=True).start()

    def client(self, timeout=5):
        return tidelane.Client(self.url, self.token, timeout=timeout)

    def supervisors(self, node):
        """Shims have their parent's command line, so only their notes tell them from it."""
        found, network = [], os.stat(f"/run/netns/{node}").st_ino
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                is_here = os.stat(f"/proc/{pid}/ns/net").st_ino == network
                if is_here and SHIM_MODULES & set(process.cmdline()):
                    found.append(process)
        noted = self._shim_pids(node)
        forkers = [each for each in found if each.pid not in noted]
        return Supervisors([each for each in found if each.pid in noted], forkers)

    def _shim_pids(self, node):
        pids = set()
        for note in (DISKS / node).glob("agents/*/tasks/*/keeper.json"):
            with suppress(OSError, ValueError):
                pids.add(json.loads(note.read_text())["pid"])
        return pids

    def _make_hosts(self):
        run("mount -t tmpfs -o mode=755 run /run")
        run("mount -t tmpfs shm /dev/shm")
        run("ip link set lo up")
        run("ip link add name switch up type bridge")
        run(f"ip address add {BRIDGE}/24 dev switch")
        for host, address in self.addresses.items():
            (DISKS / host).mkdir(parents=True)
            size = "64m" if host in self.servers else "16m"
            run(f"mount -t tmpfs -o size={size},nr_inodes=8k {host} {DISKS / host}")
            run(f"ip netns add {host}")
            run(f"ip link add name {host} up master switch type veth peer name eth0 netns {host}")
            run(f"ip -n {host} address add {address}/24 dev eth0")
            run(f"ip -n {host} link set eth0 up")
            run(f"ip -n {host} link set lo up")

    def _start_servers(self, database):
        env = {"TIDELANE_LOGS": str(self.logs)}
        if database == "postgresql":
            tempfile.tempdir = "/dev/shm"
            self.database = Database().__enter__()
            env["TIDELANE_DATABASE"] = self.database.fresh_database().replace("127.0.0.1", BRIDGE)
        for host in self.servers:
            self._start(host, env, "server")
            until((DISKS / "server1/client.json").exists, START_S)
        self.token = json.loads((DISKS / "server1/client.json").read_text())["token"]

    def _start_the_rest(self):
        pool = {"type": "pool", "name": "lab", "provider": "hosts", "lease": "10s"}
        self.client(START_S).apply([pool])
        env = {"TIDELANE_URL": self.url, "TIDELANE_TOKEN": self.token}
        for node, flags in zip(NODES, (["--pool=lab"], []), strict=True):
            self._start(node, env, "agent", f"--name={node}", "--emulate-gpus=H100:3", *flags)
        self._start("gateway", env, "gateway")
        until(lambda: all(self.daemons[host].is_ready() for host in NODES), START_S)

    def _start(self, host, env, *arguments):
        command = [shutil.which("nsenter"), f"--net=/run/netns/{host}", sys.executable]
        command += ["-m", "tidelane", *arguments, f"--listen={self.addresses[host]}"]
        env = self._env | env | {"TIDELANE_HOME": str(DISKS / host)}
        self.daemons[host] = Daemon(command, env, self.folder / f"{host}.log")

    def _supervise(self):
        while True:
            time.sleep(1)
            self.exits.update(h for h, daemon in self.daemons.items() if daemon.restart_if_exited())
