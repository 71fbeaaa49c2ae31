"""What requests mean, with no transport."""

import asyncio
import json

import pytest

from tidelane.gateway.calls import MAX_UNDECLARED_MODELS, Calls
from tidelane.gateway.rate_limits import RateLimits
from tidelane.model.identity import digest
from tidelane.model.protocol import ApiKey, Endpoint, Pass, Route, Routes, Spending

REPLICA = (Endpoint("chat.0", "http://node", "secret"),)
CHAT = Route("1", "/ada/chat", REPLICA, 1, 0, models={"big": "big", "best": "big"}, health="/up")
OTHER = Route("2", "/bob/other", REPLICA, 1, 0, models={"org/small": "org/small"}, health="/")
OPEN = Route("3", "/bob/open", REPLICA, 1, 0, auth=False, models={"free": "free"})
KEYS = {
    digest("tl_key"): ApiKey("ada", "acme", ("ada/chat",), rpm=2),
    digest("tl_expired"): ApiKey("ada", "old", ("ada/chat",), expires_ns=1),
}
PREFLIGHT = {
    "origin": "https://app.example",
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization",
}


def gateway(*routes):
    calls = Calls()
    calls.reroute(Routes(routes or (CHAT, OTHER, OPEN), {digest("tl_ada"): Pass("ada")}, KEYS))
    return calls


def send(body=b"", path="/v1/chat/completions", key="tl_key", to=None, method=None, headers=()):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"authorization": f"Bearer {key}", **dict(headers)}
    call = (to or gateway()).begin(method or ("POST" if body else "GET"), path, headers, "::1")
    if not call.reply:
        call.take_body(body)
    return call


def content(call):
    return json.loads(call.reply.body)


@pytest.mark.parametrize(
    ("body", "key", "status", "code"),
    [
        (b"{not json", "tl_key", 400, "invalid_json"),
        (b'["big"]', "tl_key", 400, "invalid_json"),
        (b'{"model": "\xff"}', "tl_key", 400, "invalid_json"),
        pytest.param(b'{"a":' + b"[" * 100_000, "tl_key", 400, "invalid_json", id="deep"),
        ({"model": 7}, "tl_key", 400, "missing_model"),
        ({"model": "nothing"}, "tl_key", 404, "model_not_found"),
        ({"model": "org/small"}, "tl_key", 404, "model_not_found"),
        ({"model": "big"}, "tl_revoked", 401, "invalid_api_key"),
        ({"model": "big"}, "tl_expired", 401, "invalid_api_key"),
        ({"model": "big"}, "", 401, "invalid_api_key"),
    ],
)
def test_refusals_at_v1_have_the_shape_of_openai(body, key, status, code):
    call = send(body, key=key)

    assert (call.reply.status, content(call)["error"]["code"]) == (status, code)
    assert content(call)["error"].keys() == {"message", "type", "param", "code"}
    assert call.reply.headers["X-Request-Id"] == call.id


def test_a_services_own_url_keeps_its_plain_errors_and_takes_any_body():
    path = "/ada/chat/v1/completions?x=1"

    assert content(send(b"x", path, key=""))["error"].startswith("this service needs a Tidelane")
    call = send(b"{not json", path)
    assert (call.reply, call.target, call.body) == (None, "/v1/completions?x=1", b"{not json")


@pytest.mark.parametrize(
    ("key", "models"),
    [("tl_key", "best big free"), ("tl_ada", "best big free org/small"), ("any", "free")],
)
def test_the_list_has_the_models_that_the_caller_may_use(key, models):
    listed = content(send(path="/v1/models", key=key))["data"]

    assert [model["id"] for model in listed] == models.split()


def test_a_model_with_a_slash_can_be_retrieved():
    assert content(send(path="/v1/models/org%2Fsmall", key="tl_ada"))["id"] == "org/small"


def test_an_alias_is_replaced_and_the_rest_stays_as_it_was_written():
    call = send(b'{"model":"best","seed":1e400,"stream":true,"stream_options":{"a":1}}')

    assert call.route is CHAT
    assert call.body == (
        b'{"model":"big","seed":1e400,"stream":true,"stream_options":{"a":1,"include_usage":true}}'
    )


def test_a_form_and_a_query_name_their_model_too():
    form = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nbest\r\n--b--\r\n'
    described = {"content-type": "multipart/form-data; boundary=b"}

    assert send(form, headers=described).body == form.replace(b"best", b"big")
    assert send(path="/v1/realtime?model=big").route is CHAT


def test_our_credentials_stay_here_and_a_replicas_own_goes_on():
    call = send({"model": "big"}, key="sk-of-vllm", headers={"x-api-key": "tl_key"})

    assert (call.reply, call.request_headers["x-api-key"]) == (None, None)
    assert "authorization" not in call.request_headers
    assert send(path="/bob/open/", key="tl_revoked").request_headers["authorization"] is None


def test_a_preflight_needs_no_key_but_an_open_service_answers_its_own():
    for path in ("/v1/chat/completions", "/ada/chat/x"):
        reply = send(path=path, key="", method="OPTIONS", headers=PREFLIGHT).reply
        assert reply.status == 204
        assert reply.headers["Access-Control-Allow-Headers"] == "authorization"
    refused = send({"model": "big"}, key="", headers={"origin": "https://app.example"})
    assert refused.reply.headers["Access-Control-Allow-Origin"] == "*"
    assert send(path="/bob/open/x", key="", method="OPTIONS", headers=PREFLIGHT).reply is None


@pytest.mark.parametrize(
    ("request_line", "is_probe"),
    [
        ("GET /ada/chat/up", True),
        ("GET /ada/chat/metrics", True),
        ("POST /ada/chat/health", False),
        ("GET /bob/other/", False),
    ],
)
def test_the_gateway_decides_what_is_a_probe(request_line, is_probe):
    method, path = request_line.split()

    call = send(path=path, method=method, key="tl_ada", headers={"tidelane-probe": "1"})

    assert bool(call.probe) == bool(call.request_headers["tidelane-probe"]) == is_probe


def test_a_user_called_v1_keeps_their_urls_but_takes_no_models_traffic():
    theirs = Route("9", "/v1/chat", REPLICA, 1, 0)

    assert send({"model": "big"}, key="tl_ada", to=gateway(theirs)).route is theirs
    assert send({"model": "big"}, key="tl_ada", to=gateway(theirs, CHAT)).route is CHAT


def test_a_request_past_the_limit_is_told_when_to_come_back():
    calls = gateway()

    replies = [send({"model": "big"}, to=calls).reply for _ in range(3)]

    assert replies[:2] == [None, None]
    assert replies[2].status == 429
    assert 0 < int(replies[2].headers["Retry-After"]) <= 30


def test_a_key_that_overdraws_its_tokens_waits_until_they_have_drained():
    now_s = 0
    limits = RateLimits(lambda: now_s)
    limits.set_keys({"k": ApiKey("ada", "acme", (), tpm=600)})

    limits.spend("k", Spending(tokens=899))

    assert limits.exceeded("k") == ("tokens", 600, 30)
    now_s = 30
    assert limits.exceeded("k") is None


def test_a_prompt_is_charged_to_a_caller_who_leaves_before_the_answer():
    calls = Calls()
    calls.reroute(Routes((CHAT,), {}, {digest("tl_key"): ApiKey("ada", "a", ("ada/chat",), tpm=9)}))
    call = send({"model": "big", "prompt": "tide " * 100}, to=calls)

    call.abandoned()
    call.finish()

    assert send({"model": "big"}, to=calls).reply.status == 429


def test_callers_cannot_make_up_model_names_without_end():
    calls = gateway()

    names = {calls.counted_as(CHAT, f"made-up-{number}") for number in range(1000)}

    assert len(names) == MAX_UNDECLARED_MODELS + 1
    assert calls.counted_as(CHAT, "big") == "big"


@pytest.mark.parametrize("path", ["/ada/shop/orders/completions", "/ada/shop/messages"])
def test_a_service_that_is_no_model_server_is_left_alone(path):
    shop = gateway(Route("4", "/ada/shop", REPLICA, 1, 0))
    body = b'{"stream": true, "text": "hello"}'

    call = send(body, path, key="tl_ada", to=shop)

    assert call.body == body
    assert "accept-encoding" not in call.request_headers
    assert call.answered(200, "text/event-stream") is None
    prompt = b'{"stream": true, "prompt": "hello"}'
    assert b"include_usage" in send(prompt, "/ada/shop/completions", "tl_ada", shop).body


def test_a_stream_is_counted_even_if_only_the_model_server_can_read_its_request(tmp_path):
    calls = Calls(tmp_path / "log")
    calls.reroute(Routes((CHAT,), {}, KEYS))
    body = b'{"prompt": "Python writes and reads this", "stream": true, "top_k": -Infinity}'

    async def stream():
        call = send(body, "/ada/chat/v1/completions", to=calls)
        call.answered(200, "text/event-stream").feed(b"data: {}\n\n" * 5)
        call.finish()
        calls.access_log.flush()

    asyncio.run(stream())
    logged = json.loads((tmp_path / "log").read_text())
    assert (logged["input_tokens"], logged["output_tokens"]) == (len(body) // 4, 5)
