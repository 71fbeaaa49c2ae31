"""One cluster's run, from inside its sandbox."""

import shutil
import socket
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import msgspec

from harness.chaos.cluster import Cluster
from harness.chaos.faults import Injector
from harness.chaos.judge import Judge, read_journal
from harness.chaos.load import Load
from harness.chaos.plan import faults_of
from harness.chaos.planted import plant
from harness.chaos.sandbox import HOSTNAME, REPORT, Report, Run
from harness.live import until
from tidelane.model.errors import TidelaneError

PATIENCE_S = 90


def main(run):
    folder = Path(run.folder)
    cluster = Cluster(folder, run.database, run.source)
    injector = Injector(cluster)
    with Load(cluster, run.seed) as load:
        until(lambda: load.requests["answered"] and any(load.journals.iterdir()), PATIENCE_S)
        injector.play(faults_of(run.seed, run.database, run.interval_s), run.faults)
    if run.planted:
        plant(cluster, load)
    patience_s = 0 if run.planted else PATIENCE_S
    findings = Judge(cluster, load, injector.killed_shims, patience_s).findings()
    events = Counter(e.event for path in load.journals.iterdir() for e in read_journal(path))
    work = {
        "jobs acknowledged": len(load.acknowledged),
        "starts of jobs": events["started"],
        "log lines": events["printed"],
        "offloads": events["offload"],
        "SIGCONTs to jobs, as after a pause": events["continued"],
        "requests answered": load.requests["answered"],
        "requests failed": load.requests["failed"],
        "daemons that exited by themselves": cluster.exits.total(),
    }
    (folder / REPORT).write_bytes(msgspec.json.encode(Report(injector.injected, work, findings)))
    if findings:
        keep_evidence(cluster, load)


def keep_evidence(cluster, load):
    """The disks and the database end with the sandbox."""
    shutil.copytree(cluster.logs, cluster.folder / "logs")
    with suppress(TidelaneError), cluster.client() as client:
        for name in load.acknowledged:
            record = msgspec.json.format(msgspec.json.encode(client.describe(name)))
            (cluster.folder / "logs" / f"{name}.json").write_bytes(record)


if __name__ == "__main__":
    if socket.gethostname() != HOSTNAME:
        sys.exit('This mounts over /run. Start it by "python -m benchmarks.chaos".')
    main(msgspec.json.decode(sys.argv[1], type=Run))
