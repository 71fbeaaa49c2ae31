"""Asks for four workers where two fit, computes, and closes the cluster."""

import json
import subprocess

from dask.distributed import Client
from dask_jobqueue import SLURMCluster

if __name__ == "__main__":
    cluster = SLURMCluster(
        cores=1,
        memory="500MB",
        queue="train",
        account="cv",
        nanny=False,
        job_extra_directives=["--gres=gpu:1"],
        worker_extra_args=["--host", "127.0.0.1", "--no-dashboard"],
        scheduler_options={"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"},
    )
    with cluster, Client(cluster) as client:
        cluster.scale(jobs=4)
        client.wait_for_workers(2)
        total = client.submit(sum, client.map(abs, range(-10, 0))).result()
        states = subprocess.check_output(["squeue", "-h", "-o", "%T"], text=True).split()
    print(json.dumps({"total": total, "states": states}))
