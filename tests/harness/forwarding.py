"""A connection through `tidelane port-forward`."""

import socket
import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def forwarding(box, name, port, env=None):
    """Yields it, with the standard error of the command."""
    command = [sys.executable, "-m", "tidelane", "port-forward", name, f":{port}"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=box.env | (env or {}), **streams) as process:
        try:
            local = int(process.stdout.readline().split()[1].partition(":")[2])
            with socket.create_connection(("127.0.0.1", local), 60) as connection:
                yield connection, process.stderr
        finally:
            process.kill()
