"""Two servers behind a real PgBouncer, which gives each transaction any of its connections."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import suppress

import pytest

from harness.live import until
from harness.redundant import NO_HARM, Load, Redundant
from tidelane.host.listening import free_port
from tidelane.store.database import connect
from tidelane.store.leadership import read_seat

SETTINGS = """
[databases]
* = host=127.0.0.1 port={postgres}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = {folder}/users
pool_mode = transaction
server_round_robin = 1
"""


@pytest.fixture
def pooler_port(postgres):
    port, folder = free_port(), postgres.folder
    (folder / "users").write_text('"tidelane" ""\n')
    settings = folder / "pgbouncer.ini"
    settings.write_text(SETTINGS.format(postgres=postgres.port, port=port, folder=folder))

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    program = shutil.which("pgbouncer") or "/usr/sbin/pgbouncer"
    user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
    with subprocess.Popen([program, settings], user=user) as pooler:
        try:
            until(listens)
            yield port
        finally:
            pooler.kill()


def epoch(cluster):
    database = connect(cluster.database)
    try:
        return read_seat(database).epoch
    finally:
        database.dispose()


def test_the_leader_keeps_its_lead_and_a_frozen_one_is_replaced(postgres, pooler_port, tmp_path):
    with Redundant(tmp_path, postgres.fresh_database()) as cluster:
        cluster.up(database_ports={"one": pooler_port, "two": pooler_port})

        with Load(cluster) as load:
            until(lambda: len(load.acknowledged) >= 30 or epoch(cluster) > 1, within=60)
        assert epoch(cluster) == 1
        assert load.tally() == NO_HARM

        cluster.signal("one", signal.SIGSTOP)
        cluster.runs_a_job(cluster.client_of("two"))
        cluster.signal("one", signal.SIGCONT)

        until(lambda: cluster.is_standing_by("one"))
        assert "prepared statement" not in cluster.output("one") + cluster.output("two")
