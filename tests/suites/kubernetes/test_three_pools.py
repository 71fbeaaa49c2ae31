"""One server over a local agent, a Slurm pool and a Kubernetes pool."""

import subprocess

from harness.installation import Installation
from harness.live import until
from harness.slurm import TESTBED, Slurm, add_pool


def test_three_kinds_of_node_share_one_queues_quota(kubernetes, live):
    subprocess.run([TESTBED / "install"], check=True)
    with Slurm(nodes=1) as slurm:
        live.env |= slurm.env
        client = live.up("H100:2", gateway=False).client
        client.apply([{"type": "queue", "name": "lab", "limit": 5}])
        with Installation(kubernetes, live, "mixed") as cluster:
            cluster.add_node("mixed-0", gpus=2)
            add_pool(live, gpu="H100:2", nodes="0..1")

            for number in range(6):
                live.submit(f"job-{number}", ["sleep", "600"], gpu=1, queue="lab")

            def running():
                return [job for job in client.workloads() if job.state == "running"]

            until(lambda: len(running()) == 5, within=90)
            pools = {node.name: node.pool for node in client.nodes()}
            assert {pools[node] for job in running() for node in job.gpus} == {"", "hpc", "mixed"}
            assert slurm.queue("%T") == ["RUNNING"]
            assert cluster.made()
            [waiting] = (job for job in client.workloads() if job.state == "pending")
            assert "limit" in client.why(waiting.id).reason

            client.cancel(running()[0].id)
            live.reaches(waiting.id, "running", within=60)
