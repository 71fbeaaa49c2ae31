"""Injecting the faults of a plan, several at once, and undoing each when its time is up."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from threading import Lock

import psutil

from harness.chaos.cluster import BRIDGE, DISKS, run
from harness.chaos.plan import Kind


class NoTarget(Exception):
    """There is no such process just now. The fault does not count."""


class Injector:
    def __init__(self, cluster):
        self._cluster, self._busy = cluster, defaultdict(Lock)
        self.injected, self.killed_shims = Counter(), set()

    def play(self, plan, count):
        """Returns when so many faults have been injected and undone."""
        log, undoings = self._cluster.folder / "faults.log", []
        with ThreadPoolExecutor(32) as threads, log.open("w", buffering=1) as file:
            while self.injected.total() < count:
                fault = next(plan)
                time.sleep(fault.after_s)
                with suppress(NoTarget), ExitStack() as stack:
                    stack.enter_context(self._busy[fault.target])
                    detail = stack.enter_context(self._inject(fault)) or ""
                    what = f"{fault.host}: {fault.kind} for {fault.lasts_s:.1f} s {detail}"
                    print(f"{time.time():.3f} {what}", file=file)
                    self.injected[fault.kind] += 1
                    undoings.append(threads.submit(_undo, stack.pop_all(), fault.lasts_s))
        for undoing in undoings:
            undoing.result()

    def _inject(self, fault):
        return {
            Kind.KILL: self._kill,
            Kind.FREEZE: self._freeze,
            Kind.KILL_SHIM: self._signal_supervisor,
            Kind.FREEZE_SHIM: self._signal_supervisor,
            Kind.KILL_FORKER: self._signal_supervisor,
            Kind.FREEZE_FORKER: self._signal_supervisor,
            Kind.FILL_BLOCKS: _fill_blocks,
            Kind.FILL_INODES: _fill_inodes,
            Kind.DROP_PACKETS: self._drop_packets,
            Kind.CRASH_DATABASE: self._crash_database,
        }[fault.kind](fault)

    @contextmanager
    def _kill(self, fault):
        daemon = self._cluster.daemons[fault.host]
        with daemon.lock:
            daemon.process.kill()
            yield
            daemon.process.wait()
            daemon.start()

    @contextmanager
    def _freeze(self, fault):
        daemon = self._cluster.daemons[fault.host]
        with daemon.lock:
            daemon.process.send_signal(signal.SIGSTOP)
            yield
            daemon.process.send_signal(signal.SIGCONT)

    @contextmanager
    def _signal_supervisor(self, fault):
        shims, forkers = self._cluster.supervisors(fault.host)
        if not (found := shims if fault.kind in (Kind.KILL_SHIM, Kind.FREEZE_SHIM) else forkers):
            raise NoTarget
        process = found[fault.pick % len(found)]
        kills = fault.kind in (Kind.KILL_SHIM, Kind.KILL_FORKER)
        try:
            process.send_signal(signal.SIGKILL if kills else signal.SIGSTOP)
        except psutil.NoSuchProcess:
            raise NoTarget from None
        if kills:
            self.killed_shims.add(process.pid)
        yield f"(process {process.pid})"
        with suppress(psutil.NoSuchProcess):
            process.resume()

    @contextmanager
    def _drop_packets(self, fault):
        """Those that reach the host from one peer, or from all. Its own still leave."""
        others = [a for host, a in self._cluster.addresses.items() if host != fault.host]
        peers = [BRIDGE, *others, *["10.0.0.0/24"] * 4]
        peer = peers[fault.pick % len(peers)]
        iptables = f"nsenter --net=/run/netns/{fault.host} iptables --wait"
        run(f"{iptables} --append INPUT --in-interface eth0 --source {peer} --jump DROP")
        yield f"(from {peer})"
        run(f"{iptables} --flush INPUT")

    @contextmanager
    def _crash_database(self, _):
        self._cluster.database.crash()
        yield
        self._cluster.database.start()


def _undo(stack, after_s):
    time.sleep(after_s)
    stack.close()


@contextmanager
def _fill_blocks(fault):
    """Half of the time a few blocks stay free, so that a write fails in the middle of a launch."""
    spare = max(fault.pick % 16 - 7, 0)
    with tempfile.TemporaryFile(dir=DISKS / fault.host) as file:
        while (free := shutil.disk_usage(DISKS / fault.host).free - spare * 4096) > 0:
            with suppress(OSError):  # Another writer took some of it first.
                os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, free)
        yield f"({spare} blocks free)"


@contextmanager
def _fill_inodes(fault):
    """By lowering the limit, which is far cheaper than making thousands of files."""
    disk, spare = DISKS / fault.host, max(fault.pick % 32 - 15, 0)
    limit = os.statvfs(disk).f_files
    for _ in range(100):  # It is refused if more inodes are in use by then.
        used = limit - os.statvfs(disk).f_ffree
        remount = ["mount", "-o", f"remount,nr_inodes={used + spare}", disk]
        if subprocess.run(remount, capture_output=True, check=False).returncode == 0:
            break
    else:
        raise OSError(f"cannot lower the inodes of {disk}")
    yield f"({spare} inodes free)"
    run(f"mount -o remount,nr_inodes={limit} {disk}")
