"""For each stated limit, an input just past it or far past it, and how its refusal names it."""

import json

from tidelane.client.transport import Transport
from tidelane.host.home import Access
from tidelane.model.errors import Refused

JOB = "type: job\nname: a\nrun: x\n"
TABLE = "time,requests\n"
SCENARIO = """
type: service
name: chat
simulate: {traffic: input}
---
type: node
name: a
gpu: H100:8
"""


def refusal_of(live, body):
    transport = Transport(Access(live.access["url"], live.access["token"]), 60)
    try:
        transport.call(
            "POST", "/jobs", bytes, body=body, headers={"Content-Type": "application/json"}
        )
    except Refused as refusal:
        return str(refusal)
    finally:
        transport.close()
    return "it was accepted"


def _aliases(levels):
    lines = [f"k{n + 1}: &k{n + 1} [{', '.join([f'*k{n}'] * 9)}]" for n in range(levels)]
    return "\n".join(["k0: &k0 x", *lines])


SPECS = {
    "a spec file's size": (lambda: JOB + "#" * (4 << 20), "4MiB"),
    "nesting, in brackets": (lambda: "[" * 100_000, "32"),
    "nesting, by indentation": (lambda: "".join(f"{' ' * n}a:\n" for n in range(2000)), "32"),
    "aliases": (lambda: _aliases(12), "200000 values"),
    "a long list": (lambda: JOB + "after: [" + "a," * 500_000 + "]", "200000 values"),
    "a long value": (lambda: JOB + "setup: " + "x" * (128 << 10), "128KiB"),
    "an array": (lambda: JOB + "array: 100001", "100000"),
    "GPUs on a node": (lambda: JOB + "gpu: 1025", "1024 GPUs"),
    "a duration": (lambda: JOB + "max_duration: 36501d", "100 years"),
    "a size": (lambda: JOB + "memory: 1025TiB", "1024TiB"),
}

TRAFFIC = {
    "a traffic file's size": (lambda: TABLE + "0,1\n" * (16 << 20), "64MiB"),
    "a table's columns": (lambda: (",".join(["1"] * 100_000) + "\n") * 100, "1000 columns"),
    "columns, below a title": (lambda: "Traffic\n" + "1," * (8 << 20), "1000 columns"),
    "the span of traffic": (lambda: TABLE + f"0,1\n{401 * 86_400},1\n", "400 days"),
}

BODIES = {
    "a request's size": (lambda: json.dumps({"name": "x" * (8 << 20)}), "8MiB"),
    "a request's nesting": (lambda: '{"env": ' + "[" * 100_000, "32"),
}
