"""What accounting and policy cost: a statement over a million intervals, and 50 rules."""

import json
import random
import sqlite3
import tempfile
import time

import numpy as np

from benchmarks.figures import heading, latencies, row
from harness.live import Live
from tidelane.accounting.timesheet import Account, Interval
from tidelane.model.calendar import parse_moment, zone_of
from tidelane.model.units import DAY, HOUR, MINUTE
from tidelane.store.database import open_database
from tidelane.store.ledger import BLOCK_INTERVALS, Ledger

INTERVALS = 1_000_000
GPUS = [Account("", "H100"), Account("", "L4"), Account("burst", "H100")]
START_NS, SPAN_NS = parse_moment("2025-01-01", zone_of("UTC")), 365 * DAY
RULES, ROUNDS, SUBMISSIONS = 50, 4, 75
CONDITIONS = [
    "workload.gpus <= {n} + 8 || workload.queue == 'pretrain'",
    "workload.labels.all(key, key.matches('^[a-z]+$') && size(key) < {n} + 20)",
    "!has(workload.max_duration) || workload.max_duration <= seconds('1{n}h')",
    "!workload.env.exists(name, name.startsWith('AWS_{n}'))",
    "workload.labels.team in ['vision', 'speech', 'team-{n}']",
]


def fill(live: Live) -> sqlite3.Connection:
    """A year of 300 users in 40 queues: in the ledger, and as plain rows to compare with."""
    draw, plain = random.Random(1), sqlite3.connect(live.folder / "rows.db")
    plain.execute("CREATE TABLE usage (queue, milli, start_ns, end_ns)")
    accounts = [
        Account(
            g.pool, g.model, None, f"u{u}", f"q{u % 40}", "offline", (("project", f"p{u + p}"),)
        )
        for g in GPUS
        for u in range(300)
        for p in range(3)
    ]
    live.home.mkdir(mode=0o700)
    database = open_database(f"sqlite:///{live.home}/tidelane.db")
    ledger = Ledger(database)
    with database.begin() as connection:
        ledger.add(
            connection, [Interval(g, "", 512_000, START_NS, START_NS + SPAN_NS) for g in GPUS]
        )
        for first in range(0, INTERVALS, BLOCK_INTERVALS):
            batch = []
            for number in range(first, min(first + BLOCK_INTERVALS, INTERVALS)):
                start_ns = START_NS + number * (SPAN_NS // INTERVALS)
                end_ns = start_ns + draw.randrange(MINUTE, 4 * HOUR)
                milli = draw.choice((500, 1000, 4000, 8000))
                batch.append(Interval(draw.choice(accounts), f"j{number}", milli, start_ns, end_ns))
            ledger.add(connection, batch)
            rows = ((interval.account.queue, *interval[2:]) for interval in batch)
            plain.executemany("INSERT INTO usage VALUES (?, ?, ?, ?)", rows)
    plain.commit()
    database.dispose()
    return plain


def statements(live: Live, plain: sqlite3.Connection) -> None:
    for month in range(1, 13):
        price = {"type": "price", "name": "all", "price": f"2.{month}", "since": f"2025-{month:02}"}
        live.client.apply([price])
    heading(f"A statement over {INTERVALS:,} intervals and 12 prices, by HTTP; median of 3")
    for query in ("by=queue", "by=user&by=pool", "by=label:project&every=month", "every=day"):
        url = f"{live.access['url']}/api/v1/reports/cost?period=2025&timezone=Europe/Berlin&{query}"
        seconds = []
        for _ in range(3):
            began = time.perf_counter()
            answer = live.http(url)[1]
            seconds.append(time.perf_counter() - began)
        row(query, f"{np.median(seconds):.2f} s ({len(json.loads(answer)['lines'])} lines)")
    began = time.perf_counter()
    plain.execute(
        "SELECT queue, TOTAL(milli * (end_ns - start_ns)) FROM usage GROUP BY 1"
    ).fetchall()
    row(
        "SQLite summing plain rows by queue, without prices", f"{time.perf_counter() - began:.2f} s"
    )


def rules(live: Live) -> None:
    client, policy = live.client, {"type": "policy"}
    policies = [
        {**policy, "name": f"rule-{n}", "validate": CONDITIONS[n % len(CONDITIONS)].format(n=n)}
        for n in range(RULES)
    ]
    job = {
        "name": "job",
        "run": "true",
        "gpu": 1,
        "max_duration": "4h",
        "labels": {"team": "vision"},
    }
    job["env"] = {f"VARIABLE_{n}": "value" for n in range(10)}

    def timed() -> float:
        began = time.perf_counter()
        client.submit(job)
        return time.perf_counter() - began

    bare, ruled = [], []
    for _ in range(ROUNDS):
        bare += [timed() for _ in range(SUBMISSIONS + 1)][1:]
        client.apply(policies)
        ruled += [timed() for _ in range(SUBMISSIONS + 1)][1:]
        for number in range(RULES):
            client.delete("policy", f"rule-{number}")
    heading("A submission, from the call to its durable answer")
    latencies("without rules", bare)
    latencies(f"with {RULES} rules", ruled)
    row("added at the median", f"{(np.median(ruled) - np.median(bare)) * 1000:.2f} ms")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Live(folder) as live:
        plain = fill(live)
        live.start("server", "server", "--port=0")
        statements(live, plain)
        rules(live)


if __name__ == "__main__":
    main()
