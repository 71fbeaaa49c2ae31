"""Restart a server that has a million finished jobs, beside one that has a thousand."""

import argparse
import tempfile
import time

from sqlalchemy import String, cast, func, insert, literal, select

from benchmarks.figures import heading, row
from harness import crowd
from harness.live import Live, until
from tidelane.store.database import open_database
from tidelane.store.schema import metadata

REAL_JOBS = 1000


def multiply(url: str, times: int) -> None:
    """Copy every row that tells of a job under new ids: running a million would take too long."""
    copies = select(literal(1).label("n")).cte(recursive=True)
    copies = copies.union_all(select(copies.c.n + 1).where(copies.c.n < times - 1))
    database = open_database(url)
    with database.begin() as connection:
        for table in metadata.sorted_tables:
            if table.name == "archive" or "workload" in table.c:
                columns = [c for c in table.c if c is not table.autoincrement_column]
                values = [
                    cast(copies.c.n, String) + "-" + c
                    if c.name in ("id", "workload", "allocation")
                    else c
                    for c in columns
                ]
                rows = select(*values).select_from(copies.join(table, literal(True)))
                connection.execute(insert(table).from_select(columns, rows))
                count = connection.scalar(select(func.count()).select_from(table))
                row(f"rows in {table.name}", str(count))
    database.dispose()


def restart(live: Live, name: str) -> None:
    began_s = time.monotonic()
    live.start("server")
    live.submit("first", "true")
    row(name, f"{time.monotonic() - began_s:.2f} s")
    began_s = time.monotonic()
    live.client.workloads(finished=True, limit=100)
    row("  then listing the last hundred", f"{(time.monotonic() - began_s) * 1000:.0f} ms")
    live.kill("server")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1_000_000)
    jobs = parser.parse_args().jobs
    with tempfile.TemporaryDirectory() as folder, Live(folder) as live:
        live.start("server", "server", "--port=0")
        crowd.join(live, REAL_JOBS // 8)
        live.submit("sweep", "true", gpu=1, array=REAL_JOBS)
        until(lambda: all(w.state == "running" for w in live.client.workloads()))
        live.client.wait(live.client.cancel("sweep").array)
        live.kill("crowd")
        live.kill("server")
        heading("From starting the server, after kill -9, to its first accepted job")
        restart(live, f"{REAL_JOBS} finished jobs")
        multiply(f"sqlite:///{live.home}/tidelane.db", jobs // REAL_JOBS)
        restart(live, f"{jobs} finished jobs")


if __name__ == "__main__":
    main()
