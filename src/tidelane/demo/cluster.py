"""A cluster that lives in one folder, listens on loopback and leaves nothing running."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from tidelane.client.api import Client
from tidelane.host.home import Access
from tidelane.host.supervisor import Supervisor
from tidelane.model.errors import TidelaneError

END_WITHIN_S = 60


@contextmanager
def private_cluster(folder: Path, emulate_gpus: str | None, log: TextIO) -> Iterator[Access]:
    """It points this process's `TIDELANE_HOME` at the folder. `log` must be a named file."""
    os.environ["TIDELANE_HOME"] = str(folder / "state")
    os.environ["TIDELANE_CHECKPOINT_ROOT"] = str(folder / "checkpoints")
    os.environ.pop("TIDELANE_DATABASE", None)
    os.environ.pop("TIDELANE_TICKET", None)
    agent = ["--name=demo", *([f"--emulate-gpus={emulate_gpus}"] if emulate_gpus else [])]
    supervisor = Supervisor(["--port=0"], ["--port=0"], agent, output=log)
    try:
        if supervisor.start():
            raise TidelaneError(f"the cluster did not start: {Path(log.name).read_text()}")
        try:
            yield supervisor.access
        finally:
            with suppress(TidelaneError, TimeoutError):
                end_all(Client(supervisor.access.url, supervisor.access.token))
    finally:
        supervisor.stop()


def end_all(client: Client) -> None:
    for workload in [client.cancel(workload.id) for workload in client.workloads()]:
        client.wait(workload.id, timeout=END_WITHIN_S)
