"""A login node whose Slurm commands are Tidelane's."""

import subprocess

from harness.live import until


class LoginNode:
    def __init__(self, live):
        self.live, self.folder = live, live.folder
        written = live.cli("slurm-commands", live.folder / "bin")
        assert written.returncode == 0, written.stderr
        self.env = live.env | {"PATH": f"{live.folder / 'bin'}:{live.env['PATH']}"}

    def run(self, line, **how):
        """Run a shell line."""
        return self.call("/bin/sh", "-c", line, **how)

    def call(self, *command, env=None, input="", check=True, timeout=60):
        done = subprocess.run(
            command,
            env=self.env | (env or {}),
            cwd=self.folder,
            input=input,
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
        )
        assert not (check and done.returncode), f"{command}\n{done.stdout}\n{done.stderr}"
        return done

    def lines(self, line, **how):
        return self.run(line, **how).stdout.splitlines()

    def sbatch(self, options, **how):
        return self.run(f"sbatch --parsable {options}", **how).stdout.strip()

    def reaches(self, job, state):
        until(lambda: self.lines(f"squeue -h -t all -j {job} -o %T") == [state], within=60)

    def clear(self):
        for workload in self.live.client.workloads():
            self.live.client.cancel(workload.array or workload.id, force=True)
        until(lambda: not self.live.client.workloads())
