"""The makers' vLLM on an emulated card, alone and beside a Hugging Face Trainer."""

import asyncio
import json
import os
import re
import subprocess
from functools import partial
from pathlib import Path

import aiohttp

from harness.live import until
from tidelane.agent.offload.vllm import Vllm
from tidelane.agent.plugin.host import Report

PROGRAMS = Path(__file__).with_name("serving")
CONTROLS = re.compile(
    "sleep|wake|pause|resume|abort|rpc|weight|reset|release|profile|elastic|fault|lora|checkpoint"
    "|server_info|world_size|kv_event|redoc|oauth2"
)


def events(card, name):
    return [event.event for event in card.client.describe(name).events]


def steps(card):
    return card.log("train").count("'loss'")


def steps_on(card):
    before = steps(card)
    until(lambda: steps(card) >= before + 2, within=300)


def test_its_worker_gets_the_fraction_of_the_grant(card):
    card_mib = card.client.nodes()[0].gpus[0].memory_mib

    [fraction] = until(lambda: re.findall(r"worker's fraction ([\d.]+)", card.log("chat")))

    assert 28 * 1024 < float(fraction) * card_mib < 30 * 1024
    assert "--gpu-memory-utilization is lowered from 0.92" in card.log("chat")


def test_its_gpu_workers_keep_the_size_of_the_weights_where_the_plugin_reads_it(stacks_python):
    [workers] = Path(stacks_python).parents[1].glob("lib/*/site-packages/vllm/v1/worker")

    assert "self.model_runner.model_memory_usage" in (workers / "gpu_worker.py").read_text()


def test_where_the_plugin_is_not_loaded_its_own_route_tells_of_the_flag(card):
    url = re.search(r"server on (http://127.0.0.1:\d+)", card.log("chat"))[1]

    async def ask():
        async with aiohttp.ClientSession() as session:
            return await Vllm(session, url).readiness(Report())

    assert asyncio.run(ask()).missing_flags == []


def test_callers_reach_every_route_but_those_that_control_it(card):
    paths = json.loads(card.http(f"{card.url}/openapi.json")[1])["paths"]

    assert {"/sleep", "/wake_up", "/is_sleeping", "/server_info", "/v1/messages"} <= set(paths)
    assert {p for p in paths if not Vllm.is_public(p)} == set(filter(CONTROLS.search, paths))


def test_it_sleeps_on_a_node_with_host_memory_for_its_weights_but_not_for_its_grant(card):
    card.serve("urgent", gpu=1, priority=9)
    card.client.cancel("urgent")

    request = json.dumps({"model": "tiny", "prompt": "tide", "max_tokens": 2}).encode()
    status, answer = card.http(f"{card.url}/v1/completions", request)

    assert (status, json.loads(answer)["usage"]["completion_tokens"]) == (200, 2)
    assert "offloaded" in events(card, "chat")
    assert events(card, "chat").count("started") == 1


def test_no_request_fails_and_the_trainer_beside_it_loses_nothing(
    card, stacks_python, stacks_env, tmp_path
):
    finetune = [stacks_python, "-u", str(PROGRAMS / "finetune.py")]
    env = os.environ | stacks_env | {"TOKEN": card.access["token"]}
    (tmp_path / "hurry").touch()
    card.submit("train", finetune, gpu_memory="44GiB", offload="torch", env=stacks_env, grace="3m")
    start = partial(subprocess.Popen, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True)
    calling = [stacks_python, PROGRAMS / "callers.py", card.url]

    with start(finetune) as alone, start(calling) as callers:
        try:
            steps_on(card)
            until(lambda: card.client.describe("train").pauses >= 3, within=120)
            for _ in range(10):
                card.sleeper("urgent", gpu_memory="44GiB", priority=9)
                assert card.client.describe("train").state == "offloaded"
                card.client.cancel("urgent")
                card.reaches("urgent", "cancelled")
                steps_on(card)
            card.serve("impatient", gpu=0.5, gpu_memory="44GiB", deadline="1ms", ready=0)
            until(lambda: "evicted" in events(card, "train"), within=200)
            card.client.cancel("impatient")
            steps_on(card)
        finally:
            (tmp_path / "enough").touch()
            (card.folder / "hurry").touch()
        answers = [json.loads(line) for line in callers.stdout]
        undisturbed = alone.stdout.read()
    card.reaches("train", "succeeded", within=300)

    assert len(answers) >= 10
    assert [answer for answer in answers if answer["got"] != answer["asked"]] == []
    assert events(card, "train").count("offloaded") == 10
    assert events(card, "train").count("evicted") == 1
    weights = until(lambda: re.findall("^weights .*", card.log("train"), re.MULTILINE))
    assert weights == undisturbed.splitlines()[-1:]
    assert steps(card) == undisturbed.count("'loss'")
