"""A cluster of real processes on loopback, driven as a user would drive it."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil

import tidelane
from tidelane.model.errors import TidelaneError

ECHO_SERVER = str(Path(__file__).with_name("echo_server.py"))


def until(condition, within=30):
    """The first true value of `condition`."""
    deadline = time.monotonic() + within
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {within} s"
        time.sleep(0.02)
    return value


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Live:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.home = self.folder / "home"
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("TIDELANE_")}
        self.env |= {"TIDELANE_HOME": str(self.home), "AWS_EC2_METADATA_DISABLED": "true"}
        # No test needs the public authorities, and reading them is a third of a gateway's start.
        self.env["SSL_CERT_FILE"] = os.devnull
        self.processes = {}
        self._commands = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def up(self, gpus="H100:2", gateway=True):
        self.start("server", "server", "--port=0")
        self.start("a", "agent", "--name=a", f"--emulate-gpus={gpus}", wait=not gateway)
        if gateway:
            self.start("gateway", "gateway", "--port=0")
            self.processes["a"].stdout.readline()
        return self

    def start(self, name, *arguments, env=None, wait=True):
        """Start a daemon, or start one again as it was, and wait for its first line."""
        if arguments:
            self._commands[name] = arguments, env or {}
        arguments, env = self._commands[name]
        with (self.folder / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(
                [sys.executable, "-m", "tidelane", *arguments],
                env=self.env | env,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        if wait:
            assert self.processes[name].stdout.readline(), self.output(name)

    def output(self, name):
        return (self.folder / f"{name}.log").read_text()

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].wait()
        self.processes.pop(name).stdout.close()

    def signal(self, name, number):
        self.processes[name].send_signal(number)

    @property
    def access(self):
        return json.loads((self.home / "client.json").read_text())

    @property
    def client(self):
        return tidelane.Client(self.access["url"], self.access["token"])

    def cli(self, *arguments, env=None, input=None):
        return subprocess.run(
            [sys.executable, "-m", "tidelane", *map(str, arguments)],
            env=self.env | (env or {}),
            cwd=self.folder,
            input=input,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )

    def token(self, user, role="member"):
        body = json.dumps({"user": user, "role": role}).encode()
        return json.loads(self.http(f"{self.access['url']}/api/v1/tokens", body)[1])["token"]

    def http(self, url, body=None, token=None, method=None):
        """The status and body. The token is the admin's unless one is given."""
        token = self.access["token"] if token is None else token
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        request = urllib.request.Request(url, body, headers, method=method)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(request, timeout=60) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    def submit(self, name, run, **fields):
        return self.client.submit({"name": name, "run": run, "workdir": str(self.folder), **fields})

    def sleeper(self, name, **fields):
        """Start a job that runs until it is stopped, and return its process id."""
        self.submit(name, "echo $$; exec sleep 600", **fields)
        return int(until(lambda: self.log(name)).split()[0])

    def serve(self, name="echo", ready=1, **fields):
        """Apply a service that runs `echo_server.py`, and return its URL."""
        spec = {"type": "service", "name": name, "run": [sys.executable, ECHO_SERVER], **fields}
        self.client.apply([{"health": "/health", **spec}])
        until(lambda: self.client.describe(name).ready >= ready)
        url = until(lambda: self.client.describe(name).url)
        until(lambda: self.http(url, token="")[0] != 404)
        return url

    def log(self, name):
        return b"".join(self.client.logs(name)).decode()

    def reaches(self, name, state, within=30):
        until(lambda: self.client.describe(name).state == state, within)
        return self.client.describe(name)

    def close(self):
        for name in list(self.processes):
            self.kill(name)
        # Work outlives its agent by design, so end what this cluster's shims still hold.
        for note in self.folder.glob("**/tasks/*/keeper.json"):
            with suppress(psutil.Error, OSError, TidelaneError):
                shim = psutil.Process(json.loads(note.read_text())["pid"])
                if "tidelane.agent.shim" in shim.cmdline():
                    for process in shim.children(recursive=True):
                        process.send_signal(signal.SIGKILL)
                    shim.wait(2)
