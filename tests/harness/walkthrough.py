"""Types the commands of a walk-through into a shell, and looks for what the page says they print.

In a `console` block, a command follows `$ `, and goes on after a line that ends in a backslash or a
comma. Each line below it must be printed, in that order, though others may come between. There
`...` stands for any text, and a time or a decimal for any other.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
_STEP = re.compile(r"^\$ ((?:.*[\\,]\n)*.*)\n((?:(?!\$ ).*\n)*)", re.M)
_ONLY_LOOKS = re.compile(r"tidelane (ps|describe|logs|nodes|pools)|kubectl( -n \S+)? (get|logs)")
_STAYS = re.compile(r"tidelane up|.*&$", re.S)
_VARIES = r"\d+(?:[.:]\d+)+"


class Walkthrough:
    """A reader in `folder`, which gets a copy of the examples.

    `substitutions` are made in the page and in those examples, and each must be needed.
    """

    def __init__(self, page, folder, env, substitutions=None, varies=_VARIES):
        self.folder, self._varies, self._staying = folder, varies, []
        (programs := folder / "bin").mkdir()
        (programs / "tidelane").symlink_to(Path(sys.executable).with_name("tidelane"))
        self.env = env | {"PATH": f"{programs}:{env['PATH']}", "no_proxy": "127.0.0.1"}
        text = (ROOT / "docs/walkthroughs" / page).read_text()
        blocks = re.findall(r"^```console\n(.*?)^```", text, re.M | re.S)
        self._steps = [step for block in blocks for step in _STEP.findall(block)]
        shutil.copytree(ROOT / "examples", folder / "examples")
        for old, new in (substitutions or {}).items():
            self.substitute(old, new)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._staying:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            process.wait(60)

    def substitute(self, old, new):
        files = [path for path in self.folder.glob("examples/**/*.yaml") if old in path.read_text()]
        assert files or any(old in command for command, _ in self._steps), f"no {old} is left"
        for path in files:
            path.write_text(path.read_text().replace(old, new))
        self._steps = [tuple(part.replace(old, new) for part in step) for step in self._steps]

    def through(self, words):
        """Go on to the next command with these words, and return what it printed."""
        while True:
            command, shown = self._steps.pop(0)
            printed = self._type(command, shown)
            if words in command:
                return printed

    def finish(self):
        while self._steps:
            self._type(*self._steps.pop(0))

    def _type(self, command, shown):
        """As a reader would, repeat a command that only looks until it shows what it should."""
        patient = _ONLY_LOOKS.match(command) or _STAYS.match(command)
        deadline = time.monotonic() + (400 if patient else 0)
        log = self._start(command) if _STAYS.match(command) else None
        while True:
            status, printed = (0, log.read_text()) if log else self._run(command)
            missing = self._first_missing(shown, printed)
            if not (status or missing):
                print(f"$ {command}\n{printed[-4000:]}", flush=True)
                return printed
            story = f"$ {command}\n{printed[-4000:]}\nexit code {status}, missing: {missing}"
            assert time.monotonic() < deadline, story
            time.sleep(1)

    def _run(self, command):
        """What it exports is kept for the next."""
        script = f"set -eo pipefail\n{command}\nenv -0 > .exported"
        done = subprocess.run(**self._shell(script), stdout=subprocess.PIPE, timeout=400)
        if not done.returncode:
            exported = (self.folder / ".exported").read_text().split("\0")[:-1]
            self.env = dict(each.split("=", 1) for each in exported)
        return done.returncode, done.stdout.decode()

    def _start(self, command):
        with (log := self.folder / f"terminal-{len(self._staying)}.log").open("w") as file:
            shell = self._shell(command.removesuffix("&"))
            self._staying.append(subprocess.Popen(**shell, stdout=file, start_new_session=True))
        return log

    def _shell(self, script):
        streams = {"stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
        return {"args": ["bash", "-c", script], "cwd": self.folder, "env": self.env, **streams}

    def _first_missing(self, shown, printed):
        lines = (" ".join(line.split()) for line in printed.splitlines())
        for wanted in (" ".join(line.split()) for line in shown.splitlines()):
            parts = (map(re.escape, re.split(self._varies, part)) for part in wanted.split("..."))
            pattern = re.compile(".*".join(map(self._varies.join, parts)))
            if wanted.strip(".") and not any(map(pattern.fullmatch, lines)):
                return wanted
        return None
