"""A real Envoy, with the configuration that we ship, routes through the endpoint picker."""

import json
import os
import socket
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import pytest
from envoy.service.ext_proc.v3.external_processor_pb2 import ProcessingRequest
from envoy.service.ext_proc.v3.external_processor_pb2_grpc import ExternalProcessorStub

from harness.chatting import RUN, events, metric, seen
from harness.live import Live, is_stopped, until
from tidelane.host.listening import free_port

ROOT = Path(__file__).parents[3]
ENVOY = ROOT / ".testbeds/envoy/envoy/_bin/envoy"
DESTINATION = "x-gateway-destination-endpoint"


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if not ENVOY.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run testbeds/envoy/install")
    with Live(tmp_path_factory.mktemp("cluster")) as live:
        live.up("H100:1", gateway=False)
        live.picker_port = free_port()
        live.start("gateway", "gateway", "--port=0", f"--picker-port={live.picker_port}")
        port, config = free_port(), (ROOT / "deploy/envoy/envoy.yaml").read_text()
        config = config.replace("port_value: 8080", f"port_value: {port}")
        config = config.replace("port_value: 9002", f"port_value: {live.picker_port}")
        flags = ["--concurrency", "1", "--disable-hot-restart", "--log-level", "warning"]
        live.processes["envoy"] = subprocess.Popen(
            [ENVOY, "--config-yaml", config, *flags], stdout=subprocess.PIPE
        )
        until(lambda: listens(port))
        live.envoy = f"http://127.0.0.1:{port}"
        url = live.serve("chat", run=RUN, models=["small"], gpu=1, gpu_memory="40GiB")
        live.chat = urlsplit(url).path
        live.admin = {"Authorization": f"Bearer {live.access['token']}"}
        yield live
        assert "Traceback" not in live.output("gateway")


def behind_envoy(cluster, name, **fields):
    return cluster.envoy + urlsplit(cluster.serve(name, **{"run": RUN} | fields)).path


def chat(content="Hello", model="small"):
    return {"model": model, "stream": True, "messages": [{"role": "user", "content": content}]}


def test_a_stream_is_routed_by_its_model_and_its_tokens_are_counted_for_its_key(cluster):
    key = cluster.cli("key", "create", "shop", "--service", "chat").stdout.strip()
    url, headers = f"{cluster.envoy}/v1/chat/completions", {"Authorization": f"Bearer {key}"}
    until(lambda: cluster.http(f"{cluster.envoy}/v1/models", token=key)[0] == 200)

    answer = events(url, chat(), headers)

    assert [event["choices"][0]["delta"]["content"] for event in answer] == ["one", "two", "three"]
    assert key not in json.dumps(answer)
    assert "tidelane-proxy-key" not in json.dumps(answer).lower()
    report = f"{cluster.access['url']}/api/v1/reports/tokens?by=key"
    [row] = until(lambda: [r for r in json.loads(cluster.http(report)[1]) if r["key"] == "shop"])
    assert (row["input_tokens"], row["output_tokens"]) == (7, 3)
    until(lambda: metric(cluster, "gateway_time_to_first_token_seconds_count", "chat"))


def test_a_request_through_envoy_finds_the_job_paused(cluster):
    pid = cluster.sleeper("train", gpu=1, gpu_memory="30GiB")

    answer = seen(f"{cluster.envoy}{cluster.chat}/a%2Fb?look={pid}", headers=cluster.admin)

    assert (answer["state"], answer["path"]) == ("T", f"/a%2Fb?look={pid}")
    until(lambda: not is_stopped(pid))


def test_a_large_body_arrives_whole(cluster):
    body = chat("word " * 600_000)

    answer = seen(f"{cluster.envoy}/v1/chat/completions", body, cluster.admin)

    assert answer["size"] == len(json.dumps(body["messages"]))


@pytest.mark.parametrize(
    ("body", "token", "status", "code"),
    [
        (json.dumps(chat()), "wrong", 401, "invalid_api_key"),
        (json.dumps(chat(model="large")), None, 404, "model_not_found"),
        ("{", None, 400, "invalid_json"),
    ],
)
def test_refusals_are_the_gateways_own(cluster, body, token, status, code):
    answer = cluster.http(f"{cluster.envoy}/v1/chat/completions", body.encode(), token)

    assert (answer[0], json.loads(answer[1])["error"]["code"]) == (status, code)


def test_a_caller_cannot_name_the_endpoint(cluster):
    with socket.create_server(("127.0.0.1", 0)) as other:
        named = {DESTINATION: f"127.0.0.1:{other.getsockname()[1]}", "Tidelane-Allocation": "x"}

        assert seen(cluster.envoy + cluster.chat, headers=cluster.admin | named, timeout=10)["pid"]


def test_a_request_starts_a_service_from_zero(cluster):
    url = behind_envoy(cluster, "cold", ready=0, replicas="0..1")
    assert cluster.client.describe("cold").ready == 0

    assert seen(url, headers=cluster.admin)["pid"]


def test_a_caller_that_hangs_up_frees_its_slot(cluster):
    url = behind_envoy(cluster, "single", concurrency=1, auth=False)

    with pytest.raises(TimeoutError):
        seen(f"{url}/?first=600", timeout=0.5)

    assert seen(url)["pid"]


def test_a_caller_that_stops_waiting_is_no_longer_demand(cluster):
    url = behind_envoy(cluster, "never", ready=0, run="sleep 600")

    with pytest.raises(TimeoutError):
        seen(url, headers=cluster.admin, timeout=0.5)

    until(lambda: metric(cluster, "gateway_requests_total", "never"))
    until(lambda: not metric(cluster, "service_demand_replicas", "never"))


def ask_picker(cluster, subset=None):
    """The first reply to a proxy that speaks the published protocol."""
    fields = {
        ":method": "GET",
        ":path": cluster.chat,
        "authorization": cluster.admin["Authorization"],
    }
    headers = [{"key": name, "raw_value": value.encode()} for name, value in fields.items()]
    request = ProcessingRequest(
        request_headers={"headers": {"headers": headers}, "end_of_stream": True}
    )
    if subset is not None:
        hint = request.metadata_context.filter_metadata["envoy.lb.subset_hint"]
        hint.update({f"{DESTINATION}-subset": subset})
    options = [("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(f"127.0.0.1:{cluster.picker_port}", options) as channel:
        return next(ExternalProcessorStub(channel).Process(iter([request]), timeout=30))


def test_the_header_and_the_metadata_name_one_endpoint_within_the_subset(cluster):
    reply = ask_picker(cluster)

    address = reply.dynamic_metadata["envoy.lb"][DESTINATION]
    mutation = reply.request_headers.response.header_mutation
    assert {h.header.key: h.header.raw_value for h in mutation.set_headers}[
        DESTINATION
    ] == address.encode()
    assert ask_picker(cluster, [address]).dynamic_metadata["envoy.lb"][DESTINATION] == address
    assert ask_picker(cluster, []).immediate_response.status.code == 503
