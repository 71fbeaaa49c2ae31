"""What the scripts beside this print, and where they wait so that a test can stop them there."""

import hashlib
import os
import signal
from pathlib import Path

RANK = os.environ.get("RANK") or os.environ.get("NODE_RANK", "0")


def say(text):
    os.write(1, f"{RANK}: {text}\n".encode())


def stepped(step):
    """At each step in WAIT_AT, wait until a SIGTERM has been handled."""
    say(f"step {step}")
    if str(step) in os.environ.get("WAIT_AT", "").split(","):
        signals, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        Path(f"waiting-{step}-{RANK}").touch()
        while signal.SIGTERM not in os.read(signals, 64):
            pass


def finished(model):
    weights = b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())
    say(f"weights {hashlib.sha256(weights).hexdigest()}")
