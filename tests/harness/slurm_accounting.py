"""The real Slurm with its accounting database, which `sacct` needs."""

import socket

from harness.live import until
from harness.slurm import TUNED, Slurm, _listens
from tidelane.host.listening import free_port


class SlurmWithAccounting(Slurm):
    def __init__(self, nodes=2, settings=TUNED):
        self._accounting_port = free_port()
        storage = (
            "AccountingStorageType=accounting_storage/slurmdbd",
            "AccountingStorageHost=127.0.0.1",
            f"AccountingStoragePort={self._accounting_port}",
            "AccountingStorageTRES=gres/gpu",
            "AccountingStoreFlags=job_comment",
        )
        super().__init__(nodes, (*settings, *storage))
        self._settings += (f"AccountingStoragePass={self.folder}/munge/socket",)

    def start_controller(self):
        if "slurmdbd" not in self._daemons:
            self._start_slurmdbd(self._start_mariadb())
        super().start_controller()

    def _start_mariadb(self):
        port, data = free_port(), self.folder / "mariadb"
        data.mkdir()
        self._start(
            "mariadb",
            "mariadbd",
            "--no-defaults",
            "--user=root",
            "--skip-grant-tables",
            "--skip-name-resolve",
            "--bind-address=127.0.0.1",
            f"--port={port}",
            f"--datadir={data}",
            f"--socket={data}/socket",
            "--innodb-flush-log-at-trx-commit=0",
            "--innodb-log-file-size=8M",
        )
        until(lambda: _listens(port), within=60)
        return port

    def _start_slurmdbd(self, database_port):
        settings = self.folder / "slurmdbd.conf"
        settings.touch(0o600)
        settings.write_text(
            f"AuthType=auth/munge\nAuthInfo=socket={self.folder}/munge/socket\n"
            f"DbdHost={socket.gethostname().partition('.')[0]}\nDbdAddr=127.0.0.1\n"
            f"DbdPort={self._accounting_port}\nCommunicationParameters=NoInAddrAny\n"
            f"SlurmUser=root\nPidFile={self.folder}/slurmdbd.pid\n"
            "StorageType=accounting_storage/mysql\nStorageUser=root\n"
            f"StorageHost=127.0.0.1\nStoragePort={database_port}\n"
        )
        self._start("slurmdbd", "slurmdbd", "-D")
        until(lambda: _listens(self._accounting_port), within=90)
