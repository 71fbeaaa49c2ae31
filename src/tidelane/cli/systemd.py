"""Units for Tidelane's daemons."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tidelane.model.errors import TidelaneError

UNITS = Path("/etc/systemd/system")

_FILE_FLAGS = ("--tls-cert", "--tls-key", "--ticket-file")
_UNIT = """\
[Unit]
Description=Tidelane {role}
Wants=network-online.target
After=network-online.target

[Service]
ExecStart={command}
Environment={environment}
Restart=always
RestartSec=2
{own}
[Install]
WantedBy=multi-user.target
"""
_UNPRIVILEGED = """\
User=tidelane
StateDirectory=tidelane
StateDirectoryMode=0700
NoNewPrivileges=yes
ProtectSystem=full
ProtectHome=read-only
EnvironmentFile=-/etc/tidelane/env
"""
_AGENT = """\
# Jobs outlive their agent, and the next one adopts them.
KillMode=process
OOMPolicy=continue
TasksMax=infinity
LimitMEMLOCK=infinity
EnvironmentFile=-/etc/tidelane/agent.env
"""
_GATEWAY = f"""\
{_UNPRIVILEGED}# A gateway that is stopped finishes its streams, for up to --drain-timeout.
TimeoutStopSec=16min
"""
HOMES = {
    "server": "/var/lib/tidelane",
    "gateway": "/var/lib/tidelane",
    "agent": "/var/lib/tidelane-agent",
}


def unit(
    role: str,
    arguments: Sequence[str] = (),
    home: str | None = None,
    env: Mapping[str, str] | None = None,
) -> str:
    variables = {"TIDELANE_HOME": home or HOMES[role], **(env or {})}
    words = (sys.executable, "-m", "tidelane", role, *_with_whole_paths(arguments))
    return _UNIT.format(
        role=role,
        command=" ".join(_quoted(word).replace("$", "$$") for word in words),
        environment=" ".join(_quoted(f"{name}={value}") for name, value in variables.items()),
        own={"agent": _AGENT, "gateway": _GATEWAY}.get(role, _UNPRIVILEGED),
    )


def can_install() -> bool:
    return os.geteuid() == 0 and os.path.isdir("/run/systemd/system")


def install(name: str, text: str) -> None:
    (UNITS / name).write_text(text)
    for action in (["daemon-reload"], ["enable", name], ["restart", "--no-block", name]):
        done = subprocess.run(["systemctl", *action], capture_output=True, text=True, check=False)
        if done.returncode:
            raise TidelaneError(f"systemctl {action[0]} failed: {done.stderr.strip()}")


def _with_whole_paths(arguments: Sequence[str]) -> Iterator[str]:
    """A service does not start in the folder where its flags were typed."""
    for before, word in zip(("", *arguments), arguments, strict=False):
        flag, _, value = word.partition("=")
        if before in _FILE_FLAGS:
            yield os.path.abspath(word)
        elif flag in _FILE_FLAGS and value:
            yield f"{flag}={os.path.abspath(value)}"
        else:
            yield word


def _quoted(word: str) -> str:
    for special, escaped in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("%", "%%")):
        word = word.replace(special, escaped)
    return f'"{word}"' if set(word) & set(" \t\\';") else word
