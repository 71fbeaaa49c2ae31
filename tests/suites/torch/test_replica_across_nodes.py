"""A model that is split over two nodes by torch.distributed, and sleeps with `offload: torch`."""

import json
import sys

from harness.live import until

SPLIT_MODEL = """
import json, os, torch, torch.distributed as dist
from http.server import BaseHTTPRequestHandler, HTTPServer

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
shard = torch.nn.Linear(1024, 1024).requires_grad_(False)

def forward():
    dist.barrier()  # The follower waits here, where no tensor is in a collective.
    dist.broadcast(given := torch.ones(1024), 0)
    dist.all_reduce(total := shard(given).sum())
    return total.item()

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps([os.getpid(), forward()]).encode())

while dist.get_rank():
    forward()
HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
"""


def test_each_member_offloads_itself_and_the_replica_answers_as_before(gym):
    (script := gym.workdir / "split_model.py").write_text(SPLIT_MODEL)
    url = gym.serve(
        run=[sys.executable, "-m", "torch.distributed.run", str(script)],
        ready=0,
        gpu=1,
        nodes=2,
        replicas="0..1",
        offload="torch",
        idle_timeout="200ms",
        env={"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
    )
    first = json.loads(gym.http(url)[1])

    for _ in range(2):
        until(lambda: gym.stages("echo") == ["offloaded", "offloaded"])
        assert json.loads(gym.http(url)[1]) == first
