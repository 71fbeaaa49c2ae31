"""Writing down every step, if TIDELANE_RECORD names a file, so that it can be replayed."""

import os
from pathlib import Path

from tidelane.server.context import Context


def begin(context: Context) -> None:
    if path := os.environ.get("TIDELANE_RECORD"):
        from tidelane.sim.replay import Recorder

        recorder = Recorder(Path(path), lambda: context.state)
        context.cluster.listeners.append(recorder.stepped)
        context.cluster.on_reload.append(recorder.began)
