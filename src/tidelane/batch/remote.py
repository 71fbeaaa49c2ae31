"""A Slurm command as a user starts it: it sends its words to the server and prints the answer.

Tools poll these commands, so this file imports only what is compiled into Python. Importing
`http.client` would make a run four times as long.

A request's body is fields that each end in a NUL, and then perhaps a script. The fields are the
counts of words, variables and scripts; a key; the folder; the user; the time zone and its offset;
the words; and the variables. An answer is the exit code, what to do next, the errors and the
output, with NULs between them.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import sys
import time

SEND_SCRIPT, WAIT = "script", "wait"
"""What an answer may ask for next: the script at a place among the words, or a wait for a job."""
MAX_SCRIPT_BYTES = 1 << 20

_CONNECT_S, _ANSWER_S = 5, 120
_FAILOVER_S, _OUTAGE_S = 10, 60
_READ_VARIABLES = ("SQUEUE_", "SACCT_", "SINFO_", "SLURM_JOB_NODELIST")
_SECRET_ENDINGS = ("TOKEN", "SECRET", "PASSWORD", "PASSWD", "KEY", "CREDENTIAL")
_WITHHELD = "://:@"
"""Stands for a credential, and looks like one, so that the server names it in its warning."""


class Failure(Exception):
    pass


class Server:
    def __init__(self, urls: list[str], token: str, ca_file: str = "", ca_text: str = "") -> None:
        self._urls, self._token, self._ca_file, self._ca_text = urls, token, ca_file, ca_text

    def run(self, command: str, words: list[str], script: bytes | None = None) -> list[bytes]:
        """The exit code, what to do next, the errors and the output."""
        variables = _variables(command, words, script)
        fields = [
            f"{len(words)} {len(variables)} {script is not None:d}",
            os.urandom(16).hex(),
            os.getcwd() if command == "sbatch" else "",
            os.environ.get("USER") or os.environ.get("LOGNAME", ""),
            _zone_name(),
            str(time.localtime().tm_gmtoff),
            *words,
            *variables,
        ]
        body = os.fsencode("\0".join(fields)) + b"\0" + (script or b"")
        return self._at_leader(command, body).split(b"\0", 3)

    def _at_leader(self, command: str, body: bytes) -> bytes:
        """The key in the body makes it safe to send a submission again."""
        deadline_s = time.monotonic() + (_OUTAGE_S if command == WAIT else _FAILOVER_S)
        while True:
            url, again = self._urls[0], len(self._urls) > 1 or command == WAIT
            try:
                status, headers, answer = self._post(url, command, body)
            except OSError as error:
                cause = f"cannot reach the server at {url}: {error.strerror or error}."
            else:
                if status == 200:
                    return answer
                cause, leader = _cause_in(answer, url, status), headers.get("tidelane-leader")
                if status not in (429, 502, 503, 504):
                    raise Failure(cause)
                again = True
                # A token that was given for TLS is never sent in the clear.
                if leader and leader.partition(":")[0] == url.partition(":")[0]:
                    self._urls = [url, leader, *(u for u in self._urls if u not in (url, leader))]
            if not again or time.monotonic() > deadline_s:
                raise Failure(cause)
            self._urls = [*self._urls[1:], url]
            time.sleep(0.1)

    def _post(self, url: str, command: str, body: bytes) -> tuple[int, dict[str, str], bytes]:
        scheme, _, rest = url.partition("://")
        if scheme.lower() not in ("http", "https"):
            raise Failure(f"{url} is not a URL. Write it like http://host:7420.")
        authority, slash, path = rest.partition("/")
        request = (
            f"POST {slash}{path}/slurm/{command} HTTP/1.0\r\nHost: {authority}\r\n"
            f"Authorization: Bearer {self._token}\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        connection = self._connect(authority, scheme.lower() == "https")
        try:
            connection.sendall(request.encode() + body)
            answer = b"".join(iter(lambda: connection.recv(1 << 20), b""))
        finally:
            connection.close()
        head, _, answer = answer.partition(b"\r\n\r\n")
        first, *lines = head.decode("latin-1").split("\r\n")
        pairs = (line.partition(":") for line in lines)
        headers = {name.lower(): value.strip() for name, _, value in pairs}
        whole = headers.get("content-length", str(len(answer))) == str(len(answer))
        if not (whole and first.startswith("HTTP/") and first[9:12].isdecimal()):
            raise OSError("its answer was cut short")
        return int(first[9:12]), headers, answer

    def _connect(self, authority: str, tls: bool) -> _socket.socket:
        host, _, port = authority.rpartition(":")
        if not (host and port.isdecimal()):
            host, port = authority, "443" if tls else "80"
        host = host.strip("[]")
        # As bytes, since a name in text would load the codec for international ones.
        places = _socket.getaddrinfo(host.encode(), port, 0, _socket.SOCK_STREAM)
        for place in places:
            connection = _socket.socket(*place[:3])
            connection.settimeout(_CONNECT_S)
            try:
                connection.connect(place[4])
                break
            except OSError:
                connection.close()
                if place is places[-1]:
                    raise
        connection.settimeout(_ANSWER_S)
        return self._secured(connection, host) if tls else connection

    def _secured(self, connection: _socket.socket, host: str) -> _socket.socket:
        import socket
        import ssl

        trusted = ssl.create_default_context(cafile=self._ca_file or None)
        if self._ca_text:
            trusted.load_verify_locations(cadata=self._ca_text)
        plain = socket.socket(fileno=connection.detach())
        plain.settimeout(_ANSWER_S)
        return trusted.wrap_socket(plain, server_hostname=host)


def main(server: Server, command: str, words: list[str]) -> int:
    for number in (_signal.SIGINT, _signal.SIGPIPE):
        _signal.signal(number, _signal.SIG_DFL)
    try:
        code, follow_up = _shown(server.run(command, words))
        if command == "sbatch" and follow_up[:1] == [SEND_SCRIPT]:
            script = _script("".join(words[int(follow_up[1]) :][:1]))
            code, follow_up = _shown(server.run(command, words, script))
        while follow_up[:1] == [WAIT]:
            code, follow_up = _shown(server.run(WAIT, follow_up[1:]))
    except (Failure, OSError) as error:
        print(f"{command}: error: {error}", file=sys.stderr)
        return 1
    return code


def _shown(answer: list[bytes]) -> tuple[int, list[str]]:
    if len(answer) != 4:
        raise Failure("the answer is not that of a Tidelane server. Check TIDELANE_URL.")
    for stream, text in ((sys.stderr, answer[2]), (sys.stdout, answer[3])):
        stream.buffer.write(text)
        stream.flush()
    return int(answer[0]), answer[1].decode().split()


def _script(path: str) -> bytes:
    if path in ("", "-"):
        return sys.stdin.buffer.read(MAX_SCRIPT_BYTES + 1)
    try:
        with open(path, "rb") as file:
            return file.read(MAX_SCRIPT_BYTES + 1)
    except OSError as error:
        raise Failure(f"Unable to open file {path}: {error.strerror}.") from None


def _variables(command: str, words: list[str], script: bytes | None) -> list[str]:
    """A credential stays on this machine unless an option may name it."""
    if command != "sbatch":
        return [f"{k}={v}" for k, v in os.environ.items() if k.startswith(_READ_VARIABLES)]
    header = [line for line in os.fsdecode(script or b"").split("\n") if line.startswith("#S")]
    options = " ".join([*words, *header, os.environ.get("SBATCH_EXPORT", "")])
    return [
        f"{name}={_WITHHELD if _is_credential(name, value) and name not in options else value}"
        for name, value in os.environ.items()
    ]


def _is_credential(name: str, value: str) -> bool:
    """The rule of `formats.sbatch.job`, without the time that it takes to import `re`."""
    parts = name.upper().split("_")
    authorities = (rest.partition("/")[0].split() for rest in value.split("://")[1:])
    return any(
        part in ("PASS", "AUTH", "PAT") or part.removesuffix("S").endswith(_SECRET_ENDINGS)
        for part in parts
    ) or any(":" in words[0].rpartition("@")[0] for words in authorities if words)


def _zone_name() -> str:
    link = os.readlink("/etc/localtime") if os.path.islink("/etc/localtime") else ""
    return os.environ.get("TZ", link).lstrip(":").rpartition("zoneinfo/")[2]


def _cause_in(answer: bytes, url: str, status: int) -> str:
    import json

    try:
        return str(json.loads(answer)["error"])
    except (ValueError, KeyError, TypeError):
        return f"{url} answered with HTTP status {status}."
