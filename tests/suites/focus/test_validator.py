"""A running server's export, judged by the FinOps Foundation's validator."""

import csv
import os
import re
import subprocess
from decimal import Decimal
from pathlib import Path

import pytest
from msgspec.structs import replace

from harness.billed import Billed, price
from harness.core import job, node, service
from harness.live import Live
from tidelane.model.events import NodeGone
from tidelane.model.fleet import Machine, MachineStage
from tidelane.model.units import HOUR
from tidelane.store.database import open_database

VALIDATOR = Path(__file__).parents[3] / ".testbeds" / "focus"
OFFERED = (
    "ACCOUNT_NAMING_SUPPORTED",
    "BILLING_BASED_ON_PROVISIONED_RESOURCES_SUPPORTED",
    "SUB_ACCOUNT_SUPPORTED",
    "TAGGING_SUPPORTED",
    "USAGE_MEASUREMENT_SUPPORTED",
)
"""The optional parts of FOCUS that the export has, whose rules are checked only on request."""


def two_days_of_a_fleet(database):
    fleet = Billed(database, node("a", gpus=4), at="2026-03-30T20:00Z")
    fleet.submit(price(3, cpu=0.04, memory=0.005, currency="EUR"), price(2, "low", tier="offline"))
    fleet.run(
        service("chat", cpu=4, memory="32GiB"),
        job("train", gpus=2, cpu=16, memory="100GiB", labels={"team": 'vision, "east"'}),
        job("prepare", gpus=0, cpu=0.5, memory="300MiB"),
    )
    rented = Machine("r", "burst", stage=MachineStage.STARTING, gpus=8, price_micro=6_880_000)
    fleet.state.put(replace(rented, held=True))
    fleet.ledger.settle(fleet.state, fleet.now, everything=True)
    fleet.now += 3 * HOUR
    fleet.state.drop(rented)
    fleet.ledger.settle(fleet.state, fleet.now, everything=True)
    fleet.skip("45h")
    for name in ("chat", "train", "prepare"):
        fleet.cancel(name)
    fleet.send(NodeGone("a", "retired"))


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("focus")
    two_days_of_a_fleet(open_database(url := f"sqlite:///{folder}/fleet.db"))
    with Live(folder) as live:
        live.start("server", "server", "--port=0", f"--database={url}")
        done = live.cli("report", "cost", "--period=2026", "--timezone=Europe/Berlin", "--focus")
    assert done.returncode == 0, done.stderr
    (file := folder / "focus.csv").write_text(done.stdout)
    return file


def verdicts(file):
    """By rule. The validator exits with 0 whatever it finds."""
    if not (VALIDATOR / "installed.txt").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run testbeds/focus/install")
    # It looks for its list of currencies, and writes its log, in the working directory.
    package = file.parent / "focus_validator"
    package.unlink(missing_ok=True)
    package.symlink_to(next(VALIDATOR.glob("lib/python3.12/site-packages/focus_validator")))
    options = ["--validate-version=1.2", f"--applicability-criteria={','.join(OFFERED)}"]
    done = subprocess.run(
        [
            VALIDATOR / "bin" / "focus-validator",
            f"--data-file={file}",
            "--block-download",
            *options,
        ],
        cwd=file.parent,
        env={"PATH": os.defpath},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    found = re.findall(r"^\S+ (\S+): (PASS|FAIL)(.*)", done.stdout, re.MULTILINE)
    return {rule: verdict + detail for rule, verdict, detail in found}


def test_the_export_has_every_kind_of_row_and_adds_up(export):
    rows = list(csv.DictReader(export.read_text().splitlines()))

    assert {(row["x_Kind"], row["x_Resource"], row["x_Pool"]) for row in rows} == {
        *((kind, what, "") for kind in ("usage", "idle") for what in ("gpu", "cpu", "memory")),
        ("tier", "gpu", ""),
        ("idle", "gpu", "burst"),
    }
    own, rent = 48 * (4 * 3 + 128 * Decimal("0.04") + 2048 * Decimal("0.005")), Decimal("6.88")
    assert sum(Decimal(row["BilledCost"]) for row in rows) == own + 3 * 8 * rent


def test_the_validator_finds_no_fault(export):
    found = verdicts(export)

    # InvoiceId-C-003-C asks for either of two opposites, and the one not taken is listed as failed.
    assert found.pop("InvoiceId-C-005-C").startswith("FAIL")
    assert {rule: text for rule, text in found.items() if text.startswith("FAIL")} == {}
    assert {"InvoiceId-C-003-C", "ConsumedUnit-C-000-C", "Tags-C-000-C"} <= found.keys()
