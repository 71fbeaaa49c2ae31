"""Keep a sample of the newest stored format: `PYTHONPATH=tests python tests/store/samples/make.py`.

A released format's sample is never made again.
"""

import json
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from harness.live import Live
from harness.samples import what_users_see
from tidelane.store.migrations import newest_format

DECLARATIONS = [
    {"type": "queue", "name": "lab", "guarantee": {"H100": 2}, "limit": 8, "members": ["ada"]},
    {"type": "node", "name": "a", "labels": {"site": "zürich"}},
    {"type": "pool", "name": "rack", "provider": "hosts", "lease": "1m"},
    {"type": "policy", "name": "small", "validate": "workload.gpus <= 8", "message": "Too large."},
    {"type": "preset", "name": "one", "gpu": 1},
    {"type": "price", "name": "h100", "gpu": "H100", "price": 2.5},
    {"type": "budget", "name": "lab", "queue": "lab", "gpu_hours": 100},
]
WORKLOADS = [
    {"type": "job", "name": "done", "run": "true", "gpu": 0.5},
    {"type": "job", "name": "failed", "run": "exit 3", "gpu": 1, "array": 2},
    {"type": "job", "name": "running", "run": "sleep 600", "gpu": "H100:2", "queue": "lab"},
    {"type": "job", "name": "waiting", "run": "true", "after": "running", "env": {"A": "é"}},
    {"type": "service", "name": "chat", "run": "sleep 600", "gpu": 1, "replicas": "0..2"},
]


def main():
    sample = Path(__file__).with_name(f"format-{newest_format()}")
    with tempfile.TemporaryDirectory() as folder, Live(folder) as live:
        live.up(gpus="H100:4", gateway=False)
        live.token("ada")
        live.cli("secret", "set", "example", input="not a real secret").check_returncode()
        live.client.apply(DECLARATIONS + [{**spec, "workdir": "/"} for spec in WORKLOADS])
        for name in ("done", "failed"):
            live.client.wait(name)
        live.reaches("running", "running")
        seen = json.dumps(what_users_see(live), indent=1, ensure_ascii=False)
        live.kill("server")
        with closing(sqlite3.connect(live.home / "tidelane.db")) as database:
            database.executescript("DELETE FROM servers; UPDATE leader SET holder = '', url = ''")
            sample.with_suffix(".sql").write_text("\n".join(database.iterdump()) + "\n")
        sample.with_suffix(".json").write_text(seen + "\n")


if __name__ == "__main__":
    main()
