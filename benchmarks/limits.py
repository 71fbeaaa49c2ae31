"""How long input past each limit takes to refuse, in whole processes that are capped at 1 GB."""

import resource
import sys
import tempfile
import time

from benchmarks.figures import heading, row
from harness import excesses
from harness.live import Live

CAP_BYTES = 10**9


def main() -> None:
    named = []

    def report(case: str, began_s: float, limit: str, said: str) -> None:
        named.append(f"limit of {limit}" in said)
        row(case, f"{time.monotonic() - began_s:.2f} s" + ("" if named[-1] else f": {said[-200:]}"))

    resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))  # Children inherit it.
    heading("From the start of the command or request to its refusal")
    with tempfile.TemporaryDirectory() as folder, Live(folder) as live:
        (live.folder / "scenario.yaml").write_text(excesses.SCENARIO)
        for cases, command in [
            (excesses.SPECS, ("validate", "-f", "input")),
            (excesses.TRAFFIC, ("simulate", "scenario.yaml")),
        ]:
            for case, (make, limit) in cases.items():
                (live.folder / "input").write_text(make())
                began_s = time.monotonic()
                report(case, began_s, limit, live.cli(*command).stderr)
        live.start("server", "server", "--port=0")
        for case, (make, limit) in excesses.BODIES.items():
            body, began_s = make().encode(), time.monotonic()
            report(case, began_s, limit, excesses.refusal_of(live, body))
    sys.exit(not all(named))


if __name__ == "__main__":
    main()
