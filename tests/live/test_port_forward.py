import os
import socket
import sys

from websockets.sync.client import connect

from harness.forwarding import forwarding
from harness.live import until
from harness.teams import User

REVERSING = """
import socket
with socket.create_server(("127.0.0.1", 0)) as server:
    print(server.getsockname()[1], flush=True)
    while True:
        with server.accept()[0] as caller:
            caller.sendall(caller.makefile("rb").read()[::-1])
"""


def listening(box):
    """Start a job that answers with its input reversed, once that has ended. Returns its port."""
    box.submit("reverse", [sys.executable, "-c", REVERSING])
    box.reaches("reverse", "running")
    return int(until(lambda: box.log("reverse")))


def test_a_forwarded_port_carries_bytes_both_ways_and_the_end_of_the_input(box):
    port, data = listening(box), os.urandom(3 << 20)

    with forwarding(box, "reverse", port) as (connection, _):
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)

        assert connection.makefile("rb").read() == data[::-1]
    [entry] = User(box).get("/audit", limit=1)
    assert (entry["action"], entry["detail"].endswith(f"port {port}")) == ("port-forward", True)


def test_a_member_reaches_no_port_of_another_by_that_job_or_by_their_own(box):
    port, bob = listening(box), User(box, "bob")
    bob.submit("own")
    until(lambda: bob.state("own") == "running")
    route = f"/api/v1/workloads/{box.client.describe('reverse').id}/ports/{port}"
    headers = {"Authorization": f"Bearer {bob.token}"}

    with connect(bob.url.replace("http", "ws") + route, additional_headers=headers) as direct:
        assert b"belongs to" in direct.recv()
    with forwarding(box, "own", port, bob.env) as (connection, complaints):
        assert connection.recv(1) == b""
        assert "no process of the job" in complaints.readline()


def test_nothing_is_forwarded_to_the_job_of_another_or_to_one_that_has_ended(box):
    box.submit("over", "true")
    job = box.reaches("over", "succeeded")

    foreign = box.cli("port-forward", job.id, ":80", env=User(box, "bob").env)
    ended = box.cli("port-forward", job.id, ":80")

    assert (foreign.returncode, foreign.stdout, "belongs to" in foreign.stderr) == (1, "", True)
    assert (ended.returncode, ended.stdout, "is succeeded" in ended.stderr) == (1, "", True)
