"""A real PostgreSQL on loopback, in a folder of its own."""

import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tidelane.host.listening import free_port


def programs():
    """The folder that holds initdb and pg_ctl, or None."""
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    return found and Path(found).parent


def fresh_database(server):
    name = f"tidelane_{secrets.token_hex(4)}"
    with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{server}/{name}"


class Postgres:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="tidelane-postgres-"))
        self.port = free_port()
        self.url = f"postgresql://tidelane@127.0.0.1:{self.port}"
        self._user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.

    def __enter__(self):
        if self._user:
            shutil.chown(self.folder, self._user)
        self._run("initdb", "--username=tidelane", "--auth=trust", "--encoding=UTF8", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        if (self.folder / "data/postmaster.pid").exists():
            self.crash()
        shutil.rmtree(self.folder)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self.folder}"
        self._run("pg_ctl", "start", "--wait", "--log", self.folder / "log", "--options", options)

    def crash(self):
        """Stop without a checkpoint, so that the next start recovers from the write-ahead log."""
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def fresh_database(self):
        return fresh_database(self.url)

    def _run(self, program, *arguments):
        done = subprocess.run(
            [programs() / program, "--pgdata", self.folder / "data", *arguments],
            user=self._user,
            cwd=self.folder,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr
