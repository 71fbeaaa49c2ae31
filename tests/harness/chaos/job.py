"""A job that records what it does, on a disk that no fault touches. It needs no site-packages.

It holds a lock for as long as any of its processes lives, so a second copy notices the first.
It goes on from its last recorded step, and it answers its agent as `tidelane.torch` would.
"""

import fcntl
import json
import os
import signal
import socket
import sys
import time

STEP_S = 0.1


class Agent:
    """The job's end of the offload protocol. The last order stands while the agent is away."""

    def __init__(self):
        self.goal, self._socket, self._heard, self._told = "run", None, b"", None

    def exchange(self):
        """Report the goal as reached, and take the next."""
        try:
            if not self._socket:
                self._socket, self._heard, self._told = socket.socket(socket.AF_UNIX), b"", None
                os.chdir(os.environ["TIDELANE_CONTROL"])
                self._socket.connect("socket")
            if self._told != self.goal:
                facts = {"reached": self.goal, "state_mib": 1, "boundary_ns": int(STEP_S * 1e9)}
                self._socket.sendall(json.dumps(facts).encode() + b"\n")
                self._told = self.goal
            if not (data := self._socket.recv(1 << 16, socket.MSG_DONTWAIT)):
                raise ConnectionResetError
            *orders, self._heard = (self._heard + data).split(b"\n")
            if orders:
                self.goal = json.loads(orders[-1])["goal"]
        except BlockingIOError:
            pass
        except OSError:
            self._socket.close()
            self._socket = None


def daemonize_a_worker():
    """As `ray start` does. The worker inherits the lock."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    os.setsid()
    if not os.fork():
        time.sleep(3600)
    os._exit(0)


def main(path, steps, *traits):
    journal = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def record(event, detail=""):
        os.write(journal, f"{time.time():.3f} {os.getpid()} {event} {detail}\n".encode())

    try:
        fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        record("overlapped")
        fcntl.flock(journal, fcntl.LOCK_EX)
    record("started", os.getppid())
    if "daemonizes" in traits:
        daemonize_a_worker()
    signal.signal(signal.SIGCONT, lambda *_: record("continued"))
    with open(path) as file:
        step = file.read().count(" printed ")
    agent, goal = Agent(), "run"
    while step < int(steps):
        if "offloads" in traits:
            agent.exchange()
        if goal != agent.goal:
            record(goal := agent.goal)
        if goal == "run":
            step += 1
            line = f"step-{step}-by-{os.getpid()}"
            if "reopens" in traits and step % 10 == 0:
                with open("/dev/stderr", "w") as stream:
                    print(line, file=stream)
            else:
                os.write(1, f"{line}\n".encode())
            record("printed", line)
        time.sleep(STEP_S)
    record("finished")


if __name__ == "__main__":
    main(*sys.argv[1:])
