import os
import socket
import sys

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
    causes = {box.client.describe("reverse").id: "belongs to", "own": "no process of the job"}

    for name, cause in causes.items():
        with forwarding(box, name, port, bob.env) as (connection, complaints):
            assert connection.recv(1) == b""
            assert cause in complaints.readline()
