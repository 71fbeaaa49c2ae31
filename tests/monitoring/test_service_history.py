import random
from collections import Counter

import numpy as np
import pytest
from sqlalchemy import func, select

from harness.core import Cluster, node, service
from tidelane.model.events import DemandSeen
from tidelane.model.reports import Demand
from tidelane.server.monitoring.idle_time import ServiceUse
from tidelane.server.monitoring.service_history import RINGS, ServiceHistory, first_token_s
from tidelane.store.database import open_database
from tidelane.store.schema import service_history

NOW_S = 1_800_000_000


class Recorded:
    def __init__(self, folder):
        self.database, self.tokens = open_database(f"sqlite:///{folder}/db"), Counter()
        self.history = ServiceHistory(self.database, self.tokens)
        self.cluster = Cluster(node("a"))
        self.cluster.run(service("chat", ttft="500ms"))
        self.id = self.cluster.workload("chat").id

    def report(self, **counts):
        self.history.note(self.cluster.state, DemandSeen("g", (Demand(self.id, 1, **counts),)))

    def sample(self, now_s=NOW_S):
        list(self.history.add(self.cluster.engine, now_s, 1, {self.id: ServiceUse(ready=1)}))

    def total(self, window="5m", now_s=NOW_S):
        return self.history.total("ada/chat", window, now_s)


@pytest.fixture
def chat(tmp_path):
    recorded = Recorded(tmp_path)
    yield recorded
    recorded.database.dispose()


@pytest.mark.parametrize("seed", range(5))
def test_percentiles_are_within_five_percent_and_late_answers_are_counted_exactly(chat, seed):
    chance = random.Random(seed)
    took_us = [round(chance.lognormvariate(12, 1)) for _ in range(1001)]

    chat.report(first_tokens=len(took_us), first_token_us=tuple(took_us))
    chat.sample()

    for quantile in (0.5, 0.99):
        exact_s = np.quantile(took_us, quantile) / 1e6
        assert first_token_s(chat.total(), quantile) == pytest.approx(exact_s, rel=0.05)
    assert chat.total().late == sum(each > 500_000 for each in took_us)


def test_a_gateways_sample_stands_for_all_of_its_answers(chat):
    chat.report(first_tokens=1000, first_token_us=(100_000,) * 10)
    chat.report(first_tokens=5, first_token_us=(2_000_000,) * 5)
    chat.sample()

    assert first_token_s(chat.total(), 0.99) == pytest.approx(0.1, rel=0.05)


def test_tokens_of_every_model_are_counted_once(chat):
    chat.tokens.update({("ada/chat", "base", "input"): 5, ("ada/chat", "lora", "input"): 2})
    chat.sample()
    chat.tokens["ada/chat", "base", "output"] += 3
    chat.sample()

    assert (chat.total().input_tokens, chat.total().output_tokens) == (7, 3)


def test_history_is_bounded_and_outlives_the_server(chat):
    for hours in range(0, 400, 2):
        chat.report(requests=1)
        chat.sample(now_s := NOW_S + hours * 3600)
        if hours % 20 == 18:
            chat.history.save()

    chat.history = ServiceHistory(chat.database, Counter())

    assert [chat.total(window, now_s).requests for window in RINGS] == [1, 1, 12, 84]
    with chat.database.connect() as connection:
        rows = connection.scalar(select(func.count()).select_from(service_history))
    assert rows == sum(ring.length for ring in RINGS.values())
