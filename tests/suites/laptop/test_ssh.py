"""The real OpenSSH client, through the lines that `tidelane ssh-config` prints."""

import os
import shlex
import socket
import struct
import subprocess
import sys

import pytest

from harness.live import until
from harness.teams import User
from tidelane.host.listening import free_port


@pytest.fixture(scope="module")
def work(box):
    (folder := box.folder / "work").mkdir()
    (box.folder / "ssh_config").write_text(box.cli("ssh-config").stdout)
    box.sleeper("Dev", workdir=str(folder), gpu=1, env={"WORD": "hello"})
    box.reaches("Dev", "running")
    return folder


def run(box, program, *arguments, env=None, input=b""):
    command = [program, "-F", box.folder / "ssh_config", *arguments]
    return subprocess.run(command, env=box.env | (env or {}), input=input, capture_output=True)


def test_a_command_has_the_jobs_variables_its_own_streams_and_its_exit_code(box, work):
    line = 'echo "$WORD $PWD"; cat; echo oops >&2; exit 7'

    done = run(box, "ssh", "Dev.tidelane", line, input=(data := os.urandom(5 << 20)))

    assert (done.returncode, done.stderr) == (7, b"oops\n")
    assert done.stdout == f"hello {work}\n".encode() + data


def test_tidelane_ssh_needs_no_configuration_and_gives_a_terminal(box, work):
    done = box.cli("ssh", "Dev", "--", "-F", os.devnull, "-tt", "tty", input="")

    assert (done.returncode, done.stdout[:9]) == (0, "/dev/pts/")


def test_scp_and_rsync_copy_through_it(box, work, tmp_path):
    (tmp_path / "sent").write_bytes(data := os.urandom(1 << 20))
    shell = shlex.join(["ssh", "-F", str(box.folder / "ssh_config")])

    assert run(box, "scp", tmp_path / "sent", "Dev.tidelane:there").returncode == 0
    rsync = ["rsync", "-e", shell, "Dev.tidelane:there", tmp_path / "back"]
    subprocess.run(rsync, env=box.env, check=True)

    assert (work / "there").read_bytes() == (tmp_path / "back").read_bytes() == data


def test_a_server_that_a_piped_script_starts_is_reached_through_socks_as_vs_code_does(box, work):
    socks, port = free_port(), free_port()
    (work / "page").write_text("from the job")
    script = f"{sys.executable} -u -m http.server --bind 127.0.0.1 {port} 2>/dev/null &\n"
    command = ["ssh", "-F", box.folder / "ssh_config", "-T", f"-D127.0.0.1:{socks}", "Dev.tidelane"]

    def get(address):
        with socket.create_connection(("127.0.0.1", socks), 60) as proxy:
            proxy.sendall(struct.pack("!BBH4sx", 4, 1, port, socket.inet_aton(address)))
            if not proxy.recv(8):
                return None
            proxy.sendall(b"GET /page HTTP/1.0\r\n\r\n")
            return proxy.makefile("rb").read()

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, "bash"], env=box.env, **pipes) as ssh:
        ssh.stdin.write(script.encode())
        ssh.stdin.flush()
        assert ssh.stdout.readline().startswith(b"Serving HTTP")

        assert until(lambda: get("127.0.0.1")).endswith(b"from the job")
        assert get("127.0.0.2") is None
    assert ssh.returncode == 0


def test_a_member_gets_no_shell_in_the_job_of_another(box, work):
    host = f"{box.client.describe('Dev').id}.tidelane"

    done = run(box, "ssh", host, "touch entered", env=User(box, "bob").env)

    assert (done.returncode, b"belongs to" in done.stderr) == (255, True)
    assert not (work / "entered").exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="only a root agent gives owners user ids")
def test_scp_tells_an_owner_with_no_account_on_the_node_what_to_use(box, work):
    ada = User(box, "ada@example.com")
    ada.submit("hers")
    until(lambda: ada.state("hers") == "running")

    done = run(box, "scp", box.folder / "ssh_config", "hers.tidelane:", env=ada.env)

    assert (done.returncode, b'"tidelane cp" or rsync' in done.stderr) == (255, True)
