from contextlib import suppress
from urllib.parse import urlsplit

import psutil

from harness.live import until


def test_a_second_gateway_serves_while_a_killed_one_comes_back_by_itself(live):
    live.start("up", "up", "--port=0", "--emulate-gpus=H100:1")
    first = live.serve()
    live.start("second", "gateway", "--port=0", wait=False)
    second = live.processes["second"].stdout.readline().split()[-1] + urlsplit(first).path
    children = psutil.Process(live.processes["up"].pid).children()

    next(child for child in children if "gateway" in child.cmdline()).kill()

    def answers(url):
        with suppress(OSError):
            return live.http(url, b"hello")[0] == 200

    assert answers(second)
    assert until(lambda: answers(first), within=60)
