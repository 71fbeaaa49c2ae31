"""The makers' clients and guidellm at the gateway's /v1, in front of vLLM and llama-server."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness.live import until

PROGRAMS = Path(__file__).with_name("serving")
LLAMA_SERVER = Path(__file__).parents[3] / ".testbeds/llama/bin/llama-server"
SERVICES = {"tiny": "chat", "llama": "llama"}
OWN_COUNTS = {
    "tiny": ("vllm:prompt_tokens_total", "vllm:generation_tokens_total"),
    "llama": ("llamacpp:prompt_tokens_total", "llamacpp:tokens_predicted_total"),
}
IN_FLIGHT = {"tiny": "vllm:num_requests_running", "llama": "llamacpp:requests_processing"}
TTFT = "tidelane_gateway_time_to_first_token_seconds"


@pytest.fixture(scope="module")
def gateway(card, stacks_python):
    """The gateway's URL, with llama-server beside the vLLM."""
    subprocess.run(
        [stacks_python, PROGRAMS / "tiny_gguf.py", card.folder / "tiny.gguf"], check=True
    )
    card.serve(
        "llama",
        # Without its prompt cache, the server's own metric counts every token of a prompt.
        run=f"{LLAMA_SERVER} -m tiny.gguf --alias llama --host 127.0.0.1 --port $PORT -t 1 -np 1 "
        "-c 32768 --chat-template chatml --no-cache-prompt --metrics --no-webui --offline",
        workdir=str(card.folder),
        models=["llama"],
    )
    yield card.url.rsplit("/", 2)[0]
    card.client.cancel("llama")


@pytest.fixture
def key_name(request):
    return request.node.name.replace("[", "-").rstrip("]")


@pytest.fixture
def customer(card, gateway, stacks_python, stacks_env, key_name):
    def play(scene, model, *limits):
        key = new_key(card, key_name, *limits)
        command = [stacks_python, PROGRAMS / "customer.py", gateway, key, scene, model]
        return json.loads(subprocess.check_output(command, env=os.environ | stacks_env))

    return play


def new_key(card, name, *limits):
    made = card.cli("key", "create", name, "--service=chat", "--service=llama", *limits)
    assert made.returncode == 0, made.stderr
    return made.stdout.strip()


def scrape(card, url, *names, service=""):
    families = text_string_to_metric_families(card.http(f"{url}/metrics")[1].decode())
    samples = [sample for family in families for sample in family.samples]
    samples = [each for each in samples if each.labels.get("service", "").endswith(service)]
    return [sum(sample.value for sample in samples if sample.name == name) for name in names]


def from_replica(card, model, *names):
    return scrape(card, card.client.describe(SERVICES[model]).url, *names)


def counted(card, key, requests):
    def row():
        rows = json.loads(card.http(f"{card.access['url']}/api/v1/reports/tokens?by=key")[1])
        return next((r for r in rows if (r["key"], r["requests"]) == (key, requests)), None)

    return until(row)


@pytest.mark.parametrize(("model", "name"), [("tiny", "default"), ("llama", "llama")])
def test_the_client_lists_chats_and_streams_and_our_counts_are_the_servers_own(
    card, customer, key_name, model, name
):
    before = from_replica(card, model, *OWN_COUNTS[model])

    seen = customer("every_kind", name)

    assert seen == {
        "models": ["default", "llama", "tiny"],
        "words": [5, 7, 11, 13],
        "usage": [5, 7],
        "unasked usage": [],
    }
    ours = counted(card, key_name, requests=4)
    after = from_replica(card, model, *OWN_COUNTS[model])
    theirs = [now - then for now, then in zip(after, before, strict=True)]
    assert [ours["input_tokens"], ours["output_tokens"]] == theirs
    assert ours["estimated_requests"] == 0


def test_streams_of_responses_and_of_anthropic_messages_are_counted(card, customer, key_name):
    theirs = customer("other_formats", "tiny,llama")

    ours = counted(card, key_name, requests=4)
    assert [ours["input_tokens"], ours["output_tokens"], ours["estimated_requests"]] == [*theirs, 0]


@pytest.mark.parametrize("model", SERVICES)
def test_a_cancelled_stream_stops_the_server_and_is_counted(card, customer, key_name, model):
    words_read = customer("cancel", model)

    ours = counted(card, key_name, requests=1)
    until(lambda: from_replica(card, model, IN_FLIGHT[model]) == [0])
    assert words_read <= ours["output_tokens"] < (400 if model == "tiny" else 30_000)
    assert ours["input_tokens"] > 0
    assert ours["estimated_requests"] == 1


def test_the_client_understands_our_refusals(customer):
    assert customer("refusals", "llama", "--rpm=1") == [
        ["NotFoundError", "model_not_found", True],
        ["RateLimitError", "rate_limit_exceeded", True],
    ]


def test_guidellm_sees_the_time_to_first_token_that_we_report(
    card, gateway, stacks_env, key_name, tmp_path
):
    def ours():
        return scrape(card, card.access["url"], f"{TTFT}_sum", f"{TTFT}_count", service="/chat")

    prompts = (json.dumps({"prompt": "tide " * 480, "output_tokens_count": 4}) for _ in range(12))
    (tmp_path / "prompts.jsonl").write_text("\n".join(prompts))
    backend = {"kind": "openai_http", "target": gateway, "model": "tiny"}
    backend |= {"api_key": new_key(card, key_name)}
    sum_before_s, count_before = ours()

    subprocess.run(
        [
            *("guidellm", "run", "--disable-console", "--backend", json.dumps(backend)),
            *("--profile", "kind=concurrent,streams=2"),
            *("--constraint", "kind=max_requests,count=12"),
            *("--tokenizer", f"kind=huggingface_auto,model={card.folder}/tiny"),
            *("--data", "kind=json_file,path=prompts.jsonl"),
            *("--output", "kind=json,path=report.json"),
        ],
        cwd=tmp_path,
        env=os.environ
        | stacks_env
        | {"HF_HOME": str(tmp_path), "GUIDELLM__MAX_WORKER_PROCESSES": "1"},
        check=True,
    )

    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]["successful"]
    theirs_s = sum(request["time_to_first_token_ms"] for request in requests) / 1000
    assert len(requests) == 12
    until(lambda: ours()[1] >= count_before + 12)
    assert ours()[0] - sum_before_s == pytest.approx(theirs_s, rel=0.1)
    assert counted(card, key_name, requests=12)["output_tokens"] == 12 * 4
