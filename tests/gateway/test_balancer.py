"""The balancer against modelled replicas, in virtual time."""

import asyncio
import json
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from harness.virtual_time import now, run
from tidelane.gateway.affinity import conversation_of
from tidelane.gateway.balancer import ServiceBalancer
from tidelane.model.protocol import Endpoint, Route
from tidelane.model.units import SECOND

NEVER_S = 1e6


@pytest.fixture(autouse=True)
def _virtual_clock(monkeypatch):
    monkeypatch.setattr("tidelane.gateway.balancer.monotonic", now)
    monkeypatch.setattr("tidelane.gateway.attempt.monotonic", now)
    monkeypatch.setattr("tidelane.gateway.traffic.monotonic", now)


def replicas(names, **fields):
    return tuple(Endpoint(name, "", "", **fields) for name in names)


def balancer_of(endpoints, concurrency=8, **fields):
    return ServiceBalancer(Route("s", "/u/s", endpoints, concurrency, 0, **fields), lambda: None)


def hold(balancer, count, body=b""):
    return "".join(balancer.try_pick(now(), body).endpoint.allocation for _ in range(count))


def ask(balancer, body=b""):
    with balancer.try_pick(now(), body) as attempt:
        return attempt.endpoint.allocation


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    turns = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]
    return json.dumps({"messages": [{"role": "system", "content": "Be brief."}, *turns]}).encode()


async def traffic(balancer, behave, per_second, seconds, patience_s=9, stream_s=0.1):
    """The replica that answered each request, or None. `behave` gives a status and a delay."""

    async def request():
        with balancer.counting():
            async with asyncio.timeout(patience_s):
                with await balancer.pick(now()) as attempt:
                    status, first_token_s = behave(attempt.endpoint.allocation, attempt.in_flight)
                    attempt.head(status)
                    await asyncio.sleep(first_token_s)
                    attempt.data()
                    await asyncio.sleep(stream_s)
                    attempt.end()
                    return attempt.endpoint.allocation if status == 200 else None

    requests = []
    for _ in range(round(per_second * seconds)):
        requests.append(asyncio.create_task(request()))
        await asyncio.sleep(1 / per_second)
    answers = await asyncio.gather(*requests, return_exceptions=True)
    return [None if isinstance(answer, TimeoutError) else answer for answer in answers]


def healthy(*_):
    return 200, 0.05


def broken(name, status, delay_s):
    return lambda replica, _: (status, delay_s) if replica == name else healthy()


def unhealthy(balancer):
    return [each.allocation for each in balancer.take_demand().replicas if each.unhealthy]


def in_virtual_time(test):
    return lambda: run(test())


@in_virtual_time
async def test_requests_are_packed_where_jobs_share_the_gpus():
    assert hold(balancer_of(replicas("abc"), concurrency=3), 7) == "aaabbbc"


@in_virtual_time
async def test_replicas_without_a_job_share_the_load_before_any_job_is_paused():
    endpoints = replicas("a") + replicas("bc", shared=False)

    assert hold(balancer_of(endpoints, concurrency=2), 5) == "bcbca"


@in_virtual_time
async def test_each_of_two_gateways_packs_only_its_half():
    assert hold(balancer_of(replicas("ab"), concurrency=4, gateways=2), 6) == "aabbab"


@in_virtual_time
async def test_a_conversation_returns_to_its_replica():
    balancer = balancer_of(replicas("ab"), concurrency=1)
    with balancer.try_pick(now()):
        assert ask(balancer, chat("Hello")) == "b"

    assert ask(balancer, chat("Hello", "Hi.", "And then?")) == "b"
    assert ask(balancer, chat("Goodbye", "Bye.", "And then?")) == "a"


@in_virtual_time
async def test_a_conversation_finds_its_replica_through_another_gateway():
    first, second = (balancer_of(replicas("abcd", shared=False)) for _ in range(2))

    homes = [ask(first, chat(f"Topic {n}")) for n in range(40)]

    assert [ask(second, chat(f"Topic {n}", "Yes.", "More")) for n in range(40)] == homes
    assert set(homes) == set("abcd")


@in_virtual_time
async def test_callers_that_open_alike_are_still_spread():
    counts = Counter(hold(balancer_of(replicas("ab", shared=False), 64), 40, chat("Hello")))

    assert min(counts.values()) >= 18


@pytest.mark.parametrize(
    "body",
    [b"{", b"[]", b"\xff", b'{"messages": 3}', b'{"messages": [1]}', b'{"a":' + b"[" * 10**5],
    ids=range(6),
)
def test_a_body_that_is_not_a_chat_has_no_conversation(body):
    assert conversation_of(body) is None


@in_virtual_time
async def test_a_canary_gets_its_weight_and_reports_under_its_revision():
    endpoints = replicas("n", revision=2) + replicas("ab", revision=1)
    balancer = balancer_of(endpoints, weights={2: 10, 1: 90})

    answers = await traffic(balancer, healthy, per_second=10, seconds=20)

    assert answers.count("n") == 20
    [canary] = [each for each in balancer.take_demand().replicas if each.revision == 2]
    assert (canary.answers, canary.errors) == (20, 0)


@in_virtual_time
async def test_a_revision_without_weight_serves_only_if_no_other_can():
    balancer = balancer_of(replicas("n", revision=2) + replicas("a"), 2, weights={0: 100})

    assert hold(balancer, 3) == "aan"


@in_virtual_time
async def test_a_frozen_replica_that_requests_are_packed_on_loses_few_and_is_reported():
    balancer = balancer_of(replicas("abc"), concurrency=64)
    await traffic(balancer, healthy, per_second=10, seconds=5)

    answers = await traffic(balancer, broken("a", 200, NEVER_S), per_second=10, seconds=60)

    assert answers.count(None) <= 0.05 * len(answers)
    await traffic(balancer, broken("a", 200, NEVER_S), per_second=10, seconds=10)
    assert unhealthy(balancer) == ["a"]


@in_virtual_time
async def test_callers_that_give_up_early_do_not_hide_a_frozen_replica():
    balancer, frozen = balancer_of(replicas("ab")), broken("a", 200, NEVER_S)
    await traffic(balancer, healthy, per_second=1, seconds=5)

    answers = await traffic(balancer, frozen, per_second=1, seconds=20, patience_s=0.4)

    assert answers.count("b") >= 10


@in_virtual_time
async def test_a_replica_that_fails_fast_is_ejected_and_reported():
    balancer = balancer_of(replicas("ab"))

    answers = await traffic(balancer, broken("a", 500, 0), per_second=5, seconds=40)

    assert answers.count(None) <= 10
    assert unhealthy(balancer) == ["a"]


@in_virtual_time
async def test_a_replica_that_recovers_is_used_again():
    balancer = balancer_of(replicas("ab"))
    await traffic(balancer, broken("a", 500, 0), per_second=5, seconds=5)

    assert (await traffic(balancer, healthy, per_second=5, seconds=10))[-10:] == ["a"] * 10


@in_virtual_time
async def test_requests_that_fail_everywhere_get_no_replica_replaced():
    balancer = balancer_of(replicas("abc"))

    await traffic(balancer, lambda *_: (500, 0), per_second=5, seconds=120)

    assert unhealthy(balancer) == []
    assert None not in await traffic(balancer, healthy, per_second=5, seconds=1)


@in_virtual_time
async def test_a_replica_with_slow_answers_is_merely_busy():
    balancer = balancer_of(replicas("ab"))

    for _ in range(3):
        answers = await traffic(balancer, broken("a", 200, 90), 5, seconds=60, patience_s=600)

        assert None not in answers
        assert unhealthy(balancer) == []


@in_virtual_time
async def test_requests_to_a_cut_off_node_are_ended_but_not_those_to_a_draining_replica():
    balancer, lost = balancer_of(replicas("ab"), concurrency=1), []
    balancer.try_pick(now()).on_lost = lambda: lost.append("a")
    balancer.try_pick(now()).on_lost = lambda: lost.append("b")

    balancer.reroute(replace(balancer.route, endpoints=(), unreachable=("a",)))
    balancer.take_demand()
    await asyncio.sleep(2)

    assert set(lost) == {"a"}


def loaded(takes):
    """A replica that meets an objective of 1 s with so many requests, and no more."""
    return lambda _, in_flight: (200, (in_flight - 0.5) / takes)


@in_virtual_time
async def test_a_replica_is_filled_only_while_it_meets_the_objective():
    balancer = balancer_of(replicas("abcdef"), concurrency=32, ttft_ns=SECOND)
    await traffic(balancer, loaded(4), per_second=5, seconds=30, patience_s=60, stream_s=2)
    balancer.take_demand()

    await traffic(balancer, loaded(4), per_second=5, seconds=40, patience_s=60, stream_s=2)

    demand = balancer.take_demand()
    assert max(demand.first_token_us) < 1e6
    assert demand.slots_per_request == 32 / 4


@in_virtual_time
async def test_what_a_replica_can_take_is_learnt_anew_when_requests_get_lighter():
    balancer = balancer_of(replicas("abcdef"), concurrency=32, ttft_ns=SECOND)
    await traffic(balancer, loaded(3), per_second=5, seconds=30, patience_s=60, stream_s=2)
    assert balancer.capacity == 3

    await traffic(balancer, loaded(8), per_second=5, seconds=800, patience_s=60, stream_s=2)

    assert balancer.capacity in (8, 9)


@in_virtual_time
async def test_misses_that_load_does_not_cause_do_not_shrink_a_replica():
    balancer, chance = balancer_of(replicas("ab"), 32, ttft_ns=SECOND), random.Random(0).random

    def rarely_long(*_):
        return 200, 1.5 if chance() < 0.005 else 0.1

    await traffic(balancer, rarely_long, per_second=10, seconds=200, stream_s=1)

    assert balancer.capacity >= 12


@pytest.mark.parametrize("bad", [(500, 0), (200, NEVER_S)], ids=["fails", "never ends"])
@pytest.mark.parametrize("seed", range(5))
def test_a_spell_of_bad_requests_among_good_ones_gets_no_replica_replaced(bad, seed):
    async def scenario():
        balancer, chance = balancer_of(replicas("abc"), 64), random.Random(seed).random
        await traffic(balancer, healthy, per_second=5, seconds=5)
        for _ in range(5):
            await traffic(balancer, lambda *_: bad if chance() < 0.8 else healthy(), 1, 90, 1.5)
            await traffic(balancer, healthy, per_second=10, seconds=3)

            assert unhealthy(balancer) == []

    run(scenario())


@in_virtual_time
async def test_requests_that_callers_give_up_on_are_errors_only_if_the_replica_hangs():
    balancer = balancer_of(replicas("a"))
    await traffic(balancer, healthy, per_second=5, seconds=5)
    await traffic(balancer, healthy, per_second=5, seconds=2, patience_s=0.01)
    assert balancer.take_demand().replicas[0].errors == 0

    await traffic(balancer, broken("a", 200, NEVER_S), per_second=1, seconds=6)

    assert [(each.answers, each.errors) for each in balancer.take_demand().replicas] == [(6, 6)]


FEW_SHOT = chat("An example", "Its answer", "The question")


@in_virtual_time
async def test_requests_from_one_template_still_give_a_canary_its_weight():
    endpoints = replicas("n", revision=2) + replicas("a", revision=1)
    balancer = balancer_of(endpoints, weights={2: 10, 1: 90})

    answers = [ask(balancer, FEW_SHOT) for _ in range(1000)]

    assert 80 <= answers.count("n") <= 120


@in_virtual_time
async def test_conversations_keep_their_replica_during_a_canary():
    endpoints = replicas("n", revision=2) + replicas("a", revision=1)
    balancer = balancer_of(endpoints, weights={2: 10, 1: 90})
    homes = [ask(balancer, chat(f"Topic {n}")) for n in range(50)]

    assert [ask(balancer, chat(f"Topic {n}", "Yes.", "More")) for n in range(50)] == homes


@in_virtual_time
async def test_requests_from_one_template_are_spread_where_no_job_wants_the_gpus():
    counts = Counter(hold(balancer_of(replicas("abc", shared=False), 64), 60, FEW_SHOT))

    assert max(counts.values()) <= 28
