import asyncio
import time

import pytest

from harness.azure_metadata import AzureMetadata
from tidelane.agent import spot_notices
from tidelane.host.daemon import race
from tidelane.model.errors import Refused
from tidelane.model.units import SECOND


@pytest.fixture
def azure(monkeypatch):
    with AzureMetadata("ours") as metadata:
        monkeypatch.setenv("TIDELANE_METADATA_URL", metadata.url)
        monkeypatch.setattr(spot_notices, "LOOK_EVERY_S", 0)
        yield metadata


def notices(azure):
    """What six looks tell, in seconds from before the first."""
    told, began_ns = [], time.time_ns()

    async def enough():
        while azure.looks < 6:
            await asyncio.sleep(0.01)

    asyncio.run(race(spot_notices.watch(spot_notices.reader_for("azure"), told.append), enough()))
    return [(ns - began_ns) / SECOND for ns in told]


def test_the_earliest_ending_is_told_once_through_bad_answers(azure):
    azure.schedule("Redeploy", 900)
    azure.schedule("Preempt", 300)
    azure.broken = [(500, "later"), (200, "<html>"), (200, '{"Events": 1}')]

    assert notices(azure) == [pytest.approx(300, abs=30)]


def test_an_event_that_has_begun_ends_the_node_now(azure):
    azure.schedule("Reboot", None)

    assert notices(azure) == [pytest.approx(0, abs=30)]


def test_a_freeze_and_another_machines_eviction_are_no_notice(azure):
    azure.schedule("Freeze", 30)
    azure.schedule("Preempt", 30, vm="ours-2")

    assert notices(azure) == []


def test_an_unknown_cloud_is_refused():
    with pytest.raises(Refused, match='"azur" is not a choice'):
        spot_notices.reader_for("azur")
