"""The API against its own OpenAPI description, and against its limits."""

import json
import os
import random
import re
from urllib.parse import quote, urlencode

import jsonschema
import pytest

from harness import excesses
from harness.live import Live, until

ROUNDS = int(os.environ.get("TIDELANE_FUZZ", 150)) // 15
ODD = ["", "x", "train", "job", "a:b", "é" * 300, "\0", "\ud800", "../..", "%", "nan", "2024-02-30"]
ODD += [0, 1, -1, 2**63, 1e308, 0.5, True, None, [], {}, [[]], {"type": "job"}]
OF_THEIR_TYPE = {"integer": [0, 1, 2**63], "number": [0, 1e308], "boolean": [True, False]}
WAITS = re.compile(r"/(wait|logs|stream|events)$")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has no agent, so nothing that a request submits can run."""
    with Live(tmp_path_factory.mktemp("api")) as live:
        live.start("server", "server", "--port=0")
        live.submit("train", "true")
        yield live


def some(schema, description, chance):
    """Mostly what the schema describes, so that requests get past its checks."""
    if "$ref" in schema:
        schema = description["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    if chance.random() < 0.15:
        return chance.choice(ODD)
    if options := schema.get("anyOf"):
        return some(chance.choice(options), description, chance)
    if "properties" in schema:
        return {k: some(v, description, chance) for k, v in schema["properties"].items()}
    if schema.get("type") == "array":
        return [some(schema.get("items", {}), description, chance)]
    if schema.get("type") == "object":
        field = chance.choice(["gpu", "env", "name", "array", "queue", "after", "nodes", "upload"])
        return {"type": "job", "name": "fuzz", "run": "true", field: chance.choice(ODD)}
    return chance.choice(schema.get("enum") or OF_THEIR_TYPE.get(str(schema.get("type")), ODD[:12]))


def request_for(path, operation, description, chance):
    query = {}
    for parameter in operation.get("parameters", ()):
        value = str(some(parameter["schema"], description, chance))
        if parameter["in"] == "path":
            segment = quote(value, safe="", errors="replace") or "x"
            path = path.replace(f"{{{parameter['name']}}}", segment)
        elif parameter["in"] == "query" and (parameter["required"] or chance.random() < 0.5):
            query[parameter["name"]] = value
    content = operation.get("requestBody", {}).get("content", {}).get("application/json")
    body = json.dumps(some(content["schema"], description, chance)).encode() if content else None
    return f"{path}?{urlencode(query, errors='replace')}", body


def test_no_request_causes_a_server_error_and_answers_match_their_description(server):
    url, failures = server.access["url"], {}
    description = json.loads(server.http(f"{url}/api/v1/openapi.json")[1])
    for path, operations in description["paths"].items():
        for method, operation in operations.items() if not WAITS.search(path) else ():
            promised = operation["responses"].get("200", {}).get("content", {})
            for seed in range(ROUNDS):
                target, body = request_for(path, operation, description, random.Random(seed))
                status, answer = server.http(url + target, body, method=method.upper())
                if status >= 500 and status != 503:
                    failures[method, path] = target[:200], body and body[:300], answer[:200]
                elif status == 200 and (form := promised.get("application/json", {}).get("schema")):
                    schema = form | {"components": description["components"]}
                    jsonschema.Draft202012Validator(schema).validate(json.loads(answer))

    assert failures == {}
    assert "a step failed" not in server.output("server")
    assert server.client.describe("train")


@pytest.mark.parametrize(("make", "limit"), excesses.BODIES.values(), ids=excesses.BODIES)
def test_a_request_past_a_limit_is_refused_with_the_limit_named(server, make, limit):
    assert f"limit of {limit}" in excesses.refusal_of(server, make().encode())


def test_one_callers_flood_is_refused_and_others_are_served(live):
    live.start("server", "server", "--port=0", env={"TIDELANE_REQUESTS_PER_S": "1"})
    url, other = f"{live.access['url']}/api/v1/nodes", live.token("ada")

    until(lambda: b"limit of 1 requests a second" in live.http(url)[1])

    assert live.http(url, token=other)[0] == 200
