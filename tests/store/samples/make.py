"""Keep a sample of the newest stored format: `PYTHONPATH=tests python tests/store/samples/make.py`.

A released format's sample is never made again.
"""

import json
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

from harness.live import Live
from harness.samples import SECRET_KEY, what_is_stored, what_users_see
from tidelane.accounting.timesheet import Account, Interval
from tidelane.accounting.use import Use
from tidelane.forecast.track import Track
from tidelane.model.protocol import Usage, UsageRow
from tidelane.model.shape import Shape
from tidelane.model.units import DAY, HOUR, MINUTE
from tidelane.store import demand, energy, history, ledger, uses
from tidelane.store.alerts import Alerts
from tidelane.store.database import open_database
from tidelane.store.migrations import newest_format
from tidelane.store.service_history import ServicePeriod, save_service_periods
from tidelane.store.token_usage import add_usage
from tidelane.store.uploads import Uploads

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


# The first commit is also a snapshot of all that there was then.
TIDYING = """
    DELETE FROM servers;
    UPDATE leader SET holder = '', url = '';
    INSERT INTO snapshots SELECT position, batch FROM journal WHERE position = 1;
    DELETE FROM journal WHERE position = 1;
"""


def write_what_takes_time(database):
    """Rows that a server would write only after hours, or with pools and uploads."""
    books, account = ledger.Ledger(database), Account("rack", "H100", user="ada", queue="lab")
    with database.begin() as connection:
        with patch.object(ledger, "BLOCK_INTERVALS", 1):
            books.add(connection, [Interval(account, "first", 1000, 0, HOUR)])
        books.add(connection, [Interval(account, "second", 500, HOUR, 2 * HOUR)])
    track = Track(MINUTE, DAY)
    for slot, requests in enumerate([1, 2.5, 4]):
        track.raise_to(slot * MINUTE, requests)
    chunks = [demand.Chunk("ada/chat", "peaks", n, DAY, data) for n, data in track.take_unsaved()]
    demand.save_chunks(database, chunks, 0)
    energy.add_use(database, 0, {("a", "model"): energy.Use(3.6e6, 1e3, 3000, 600)})
    history.save_periods(database, [(60, 0, [history.Period(0, 60, serving=120, requests=7)])])
    chat = ServicePeriod(60, requests=7, first_tokens={120: 7}, awake=60, peak=1)
    save_service_periods(database, [(60, 0, {0: {"ada/chat": chat}})])
    use = Use("first", "first", "ada", "lab", Shape(1), False, 81_920, 5, cpu={250: 3}, ended=True)
    uses.save_uses(database, [use], 0)
    Alerts(database).add("lab/80", 0, {"budget": {"name": "lab"}, "percent": 80})
    Uploads(database).write("ada", "example", 0, b"a part of an archive", 0)
    tokens = UsageRow(0, "admin", "acme", "admin/chat", "big", 2, 30, 7, 1)
    add_usage(database, Usage("gateway", 1, (tokens,)), {"admin/chat": "default"})


def main():
    sample = Path(__file__).with_name(f"format-{newest_format()}")
    with tempfile.TemporaryDirectory() as folder, Live(folder) as live:
        live.home.mkdir(0o700)
        (key_file := live.home / "secrets.key").write_text(SECRET_KEY)
        live.up(gpus="H100:4", gateway=False)
        live.token("ada")
        live.cli("secret", "set", "example", input="not a real secret").check_returncode()
        live.client.apply(DECLARATIONS + [{**spec, "workdir": "/"} for spec in WORKLOADS])
        live.cli("key", "create", "acme", "--service=chat", "--rpm=60").check_returncode()
        for name in ("done", "failed"):
            live.client.wait(name)
        live.reaches("running", "running")
        seen = what_users_see(live)
        live.kill("server")
        database = open_database(f"sqlite:///{live.home}/tidelane.db")
        write_what_takes_time(database)
        kept = {"seen": seen, "stored": what_is_stored(database, key_file)}
        with closing(sqlite3.connect(live.home / "tidelane.db")) as file:
            file.executescript(TIDYING)
            sample.with_suffix(".sql").write_text("\n".join(file.iterdump()) + "\n")
        text = json.dumps(kept, indent=1, ensure_ascii=False)
        sample.with_suffix(".json").write_text(text + "\n")


if __name__ == "__main__":
    main()
