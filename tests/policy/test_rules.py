import re

import pytest

from tidelane.model.errors import Refused
from tidelane.model.hardware import Device, Hardware
from tidelane.model.specs.parsing import parse_spec
from tidelane.policy.presets import presets_for, sized

SMALL = 'workload.gpus <= 8 || workload.queue == "pretrain"'


def test_a_rule_sees_the_total_of_a_gang_or_a_service(rulebook):
    rules = rulebook({"validate": SMALL, "message": "Use pretrain."})

    assert rules.messages(gpu=8, nodes="1..2") == ["Use pretrain."]
    assert rules.messages(type="service", gpu=1, replicas="1..9") == ["Use pretrain."]
    assert rules.messages(gpu=8, nodes=2, queue="pretrain") == []
    assert rules.messages(gpu=0.5) == []


@pytest.mark.parametrize("action", ["refuse", "warn", "audit"])
def test_a_broken_rule_has_its_action(rulebook, action):
    assert rulebook({"validate": "false", "action": action}).actions() == [action]


@pytest.mark.parametrize(
    "condition",
    [
        "workload.max_duration == seconds('1h30m') && workload.grace == 30",
        "workload.memory == mib('2GiB') && workload.cpu == 0.5",
        "workload.models == ['H100'] && workload.gpu == 2",
        "workload.owner == 'ada' && 'ml' in workload.groups",
        "workload.run == 'python a.py' && !has(workload.image)",
        "workload.labels.all(key, value, key == 'team' && value == 'workload.nonsense')",
    ],
)
def test_what_a_rule_sees(rulebook, condition):
    fields = {"max_duration": "90m", "memory": "2G", "cpu": 0.5, "gpu": "h100:2"}
    fields |= {"run": ["python", "a.py"], "labels": {"team": "workload.nonsense"}}

    assert rulebook({"validate": condition}).messages(groups=("ml",), **fields) == []


@pytest.mark.parametrize(
    "policy",
    [
        {"validate": "workload.labels.team != ''"},
        {"validate": "workload.labels.team", "action": "warn"},
        {"when": "workload.labels.team == 'a'", "validate": "true"},
        {"when": "workload.labels.team == 'a'", "defaults": {"retries": 1}},
    ],
)
def test_a_rule_that_errs_refuses(rulebook, policy):
    [finding] = rulebook(policy).review()[1]

    assert finding.action == "refuse"
    assert finding.message.startswith('the rule needs "team", which is not given')


@pytest.mark.parametrize(
    ("condition", "words"),
    [
        (
            "workload.image.startsWith('ours/')",
            'a plain job, and so refuses it: there is no "image"',
        ),
        ("workload.gpus * 2 <= 8", "half a GPU.*Write numbers like double"),
        ("8 / int(workload.gpus + workload.gpus) > 0", "a job without GPUs"),
        ("workload.array <= 4", "a service"),
    ],
)
def test_a_rule_that_errs_on_ordinary_work_is_applied_with_a_warning(rulebook, condition, words):
    [warning] = rulebook({"validate": condition, "action": "audit"}).warnings

    assert re.search(words, warning)


def test_a_field_that_is_tested_for_or_filled_in_brings_no_warning(rulebook):
    rules = rulebook(
        {"when": "has(workload.image)", "validate": "workload.image.startsWith('ours/')"},
        {"validate": "workload.labels.team != '' && double(workload.gpus) * 2.0 <= 8.0"},
        {"defaults": {"labels": {"team": "none"}}},
    )

    assert rules.warnings == []


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ({"validate": "workload.gpus <= "}, "validate: column 18: Syntax error"),
        ({"validate": "true &&\n  gpus < 8"}, "line 2, column 3: undeclared reference to 'gpus'"),
        ({"validate": "workload.gpuz < 8"}, 'column 10: a workload has no field "gpuz". Did you'),
        ({"validate": "workload.gpus + 1"}, "it gives a value of type int"),
        ({"validate": "workload.name"}, "it gives a value of type string"),
        ({"validate": "workload.memory < '8GiB'"}, "cannot work on any workload"),
        ({"when": "1 +", "validate": "true"}, "when: column 4"),
        ({"validate": "(" * 99 + "true" + ")" * 99}, "limit"),
        ({"defaults": {"max_duration": "soon"}}, "defaults.max_duration: 'soon' is not a duration"),
        ({"defaults": {"name": "x"}}, "defaults.name"),
        ({"message": "no"}, "it does nothing"),
    ],
)
def test_a_bad_rule_is_refused_with_its_position(rulebook, policy, words):
    with pytest.raises(Refused) as refusal:
        rulebook(policy)

    assert words in str(refusal.value)


def test_a_long_loop_is_cut_off(rulebook):
    rules = rulebook({"validate": "workload.env.all(a, workload.env.all(b, true))"})

    [message] = rules.messages(env={f"V{i}": "" for i in range(200)})

    assert "cut off" in message


def test_a_rule_that_runs_away_in_few_steps_is_cut_off_and_the_next_workload_is_judged(rulebook):
    costly = "lists.range(9000).all(i, lists.range(workload.retries).size() >= 0)"
    rules = rulebook({"validate": "true"}, {"validate": costly})

    with pytest.raises(Refused, match="policy p1 was cut off"):
        rules.review(retries=1_000_000)
    assert rules.actions() == []


def test_defaults_fill_only_what_is_left_out_and_rules_see_them(rulebook):
    rules = rulebook(
        {"defaults": {"max_duration": "4h", "labels": {"team": "none", "site": "lab"}}},
        {"when": "workload.gpus == 0", "defaults": {"preset": "gpu-2", "max_duration": "1h"}},
        {"validate": "workload.gpus > 0 && 'site' in workload.labels"},
    )

    spec, findings = rules.review(labels={"team": "vision"})

    assert findings == []
    assert spec.labels == {"team": "vision", "site": "lab"}
    assert (spec.written()["max_duration"], spec.written()["gpu"]) == ("4h", 2)
    assert rules.review(gpu=1, max_duration="9h")[0].written()["max_duration"] == "9h"
    assert "max_duration" not in rules.review(type="service", gpu=1)[0].written()


def size_of(preset, declared=(), fleet=(), **fields):
    spec = parse_spec({"type": "job", "name": "a", "preset": preset, **fields})
    written = sized(spec, presets_for(map(parse_spec, declared), fleet)).written()
    return [written.get(field) for field in ("gpu", "cpu", "memory")]


def test_presets_match_cpu_and_memory_to_the_gpus():
    laptop = Hardware((Device("H100", 81920),) * 8, cpu_milli=2000, memory_mib=32768)
    own = {"type": "preset", "name": "gpu-1", "gpu": "L4:1", "cpu": 2}

    assert size_of("gpu-4") == [4, 32, "256GiB"]
    assert size_of("gpu-4", memory="1TiB") == [4, 32, "1TiB"]
    assert size_of("gpu-4", fleet=[laptop]) == [4, 1, "12GiB"]
    assert size_of("gpu-1", [own]) == ["L4:1", 2, None]
    with pytest.raises(Refused, match=r'there is no preset "gpu8"\. Did you mean "gpu-8"'):
        size_of("gpu8")


def test_a_rule_counts_every_node_of_every_replica(rulebook):
    rules = rulebook({"validate": SMALL, "message": "Use pretrain."})

    assert rules.messages(type="service", gpu=2, nodes=2, replicas="1..2") == []
    assert rules.messages(type="service", gpu=2, nodes=2, replicas="1..3") == ["Use pretrain."]
