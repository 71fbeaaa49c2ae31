"""A node that falls off the network closes nothing, and its requests must end all the same."""

import asyncio
import os
import socket
import subprocess
import sys

import uvloop

from tidelane.gateway import upstream
from tidelane.gateway.downstream import serving
from tidelane.gateway.messages import failure

ALONE = ["unshare", "--net", "--map-root-user", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]


def test_a_request_outlasts_a_busy_node_but_not_one_that_is_cut_off(tmp_path):
    command = [*ALONE, sys.executable, __file__, os.readlink("/proc/self/ns/net")]
    answer = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=60)
    assert "DROPPED" in answer


async def cut_off_a_node():
    """In a network namespace of its own, where taking loopback down drops every packet."""
    assert os.readlink("/proc/self/ns/net") != sys.argv[1], "this is the network of the tests"
    upstream.CUT_OFF_S = 3
    held = asyncio.Queue()
    node = await asyncio.start_server(lambda *streams: held.put_nowait(streams), "127.0.0.1", 7000)
    upstreams = upstream.Upstreams(remote=True)

    async def handle(request):
        return failure(
            502, (await upstreams.forward(request, "http://127.0.0.1:7000", "/", None)).name
        )

    async with (
        node,
        serving(handle, socket.create_server("gateway", family=socket.AF_UNIX), None),
    ):
        reader, writer = await asyncio.open_unix_connection("gateway")
        writer.write(b"GET / HTTP/1.0\r\n\r\n")
        _streams, answer = await held.get(), asyncio.create_task(reader.read())
        answered, _ = await asyncio.wait([answer], timeout=2 * upstream.CUT_OFF_S)
        assert not answered
        subprocess.run(["ip", "link", "set", "lo", "down"], check=True)
        print(await answer)


if __name__ == "__main__":
    uvloop.run(cut_off_a_node())
