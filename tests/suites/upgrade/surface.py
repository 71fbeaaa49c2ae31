"""Print the public surface of whichever Tidelane is on PYTHONPATH: `surface.py EMPTY_FOLDER`.

The surface is a list of facts, each a path such as ["commands", "ps", "--limit", "default", "10"].
It names nothing internal, so that it runs on every release.
"""

import dataclasses
import enum
import inspect
import io
import json
import os
import re
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import get_args
from unittest import mock

import pydantic
import typer
from prometheus_client.parser import text_string_to_metric_families

import tidelane
import tidelane.torch
from harness.live import ECHO_SERVER, Live, until

# Keys whose values are words that programs compare.
WORDS = {"action", "event", "kind", "mode", "role", "source", "stage", "state", "type", "unit"}
WORDS |= {"rung", "use"}
READS = """
    ps -a, describe gang, describe echo, describe resting, describe victim, why victim, nodes,
    queues, pools, presets, get, audit, whoami, dashboard, top --once, search H100, search gang,
    link notebook, secret list, token list, report cost, report budgets,
    report energy, report prices, report rightsizing --min-time 0s, policy check --running
"""
CLUSTER = """
{type: node, name: a, idle_watts: 100, busy_watts: 500}
{type: queue, name: lab, guarantee: {H100: 1}, limit: 8}
{type: pool, name: spare, provider: hosts}
{type: preset, name: small, gpu: 1}
{type: price, name: list, price: 2}
{type: budget, name: month, queue: lab, amount: 1000}
{type: policy, name: modest, validate: workload.gpus < 2, action: warn, message: Use fewer.}
"""
SCENARIO = """
{type: node, name: n, gpu: 'H100:3', idle_watts: 100, busy_watts: 500, labels: {site: east}}
{type: job, name: pauses, gpu: 1, gpu_memory: 20GiB, simulate: {duration: 1h}}
{type: job, name: offloads, gpu: 1, offload: torch, simulate: {duration: 1h}}
{type: job, name: leaves, gpu: 1, preemption: evict, simulate: {duration: 1h}}
{type: job, name: urgent, gpu: 3, gpu_memory: 40GiB, priority: 9, simulate: {submit: 9m, duration: 5m}}
{type: job, name: huge, gpu: 8, simulate: {duration: 1h}}
{type: service, name: chat, gpu: 1, simulate: {submit: 2h, traffic: traffic.csv, peak_replicas: 1}}
{type: simulation, until: 3h}
"""  # noqa: E501
FILES = {
    "cluster.yaml": CLUSTER.strip().replace("\n", "\n---\n"),
    "scenario.yaml": SCENARIO.strip().replace("\n", "\n---\n"),
    "traffic.csv": "time,requests\n0,1\n5400,2\n10800,1\n",
    "nodes.csv": "sn,cpu_milli,memory_mib,gpu,model\nn,8000,8192,2,H100\n",
    "pods.csv": "name,cpu_milli,memory_mib,num_gpu,gpu_milli\np,1000,1024,1,500\n",
    "batch.sh": "#!/bin/sh\n#SBATCH -J batch --array=0-0 -t 5 -c 1\nenv -0 > batch.env\n",
}


def run(line):
    """What a command prints. It runs in this process, which saves starting Python 100 times."""
    output = io.TextIOWrapper(io.BytesIO(), write_through=True)
    with mock.patch("sys.argv", ["tidelane", *line.split()]), redirect_stdout(output):
        try:
            runpy.run_module("tidelane", run_name="__main__")
        except SystemExit as ended:
            if ended.code:
                raise RuntimeError(f"tidelane {line} exited with {ended.code}") from None
    return output.buffer.getvalue().decode()


def commands():
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as called:
        run("--help")
    return command_facts(typer.main.get_command(called.call_args.args[0]), ("commands",))


def command_facts(command, at):
    yield at
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        positional = each in arguments and [f"argument {arguments.index(each)}"]
        for name in positional or each.opts + each.secondary_opts:
            yield *at, name, "required" if each.required else "accepted"
            if each.default is not None:
                yield *at, name, "default", getattr(each.default, "value", each.default)
            if each.envvar:
                yield *at, name, "variable", each.envvar
            if each.nargs == -1 or each.multiple:
                yield *at, name, "repeats"
            if not positional:
                yield *at, name, "is a switch" if each.is_flag else "takes a value"
            for choice in getattr(each.type, "choices", ()):
                yield *at, name, "choice", getattr(choice, "value", choice)
    if hasattr(command, "list_commands"):
        context = typer.Context(command)
        for name in command.list_commands(context):
            yield from command_facts(command.get_command(context, name), (*at, name))


def python():
    for module in (tidelane, tidelane.torch):
        for name in module.__all__:
            yield from python_facts(getattr(module, name), ("python", module.__name__, name))


def python_facts(thing, at):
    yield at
    if inspect.isclass(thing):
        for base in thing.__mro__[1:]:
            if base.__module__ == "builtins" or base.__name__ in tidelane.__all__:
                yield *at, "is a", base.__name__
        for name, member in inspect.getmembers(thing, inspect.isfunction):
            if not re.match("_[^_]", name):
                yield from python_facts(member, (*at, name))
    elif callable(thing):
        for position, each in enumerate(inspect.signature(thing).parameters.values()):
            variadic = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            if variadic:
                yield *at, each.kind.description
            elif each.default is each.empty:
                yield *at, each.name, "required"
            else:
                yield *at, each.name, "default", repr(each.default)
            if each.kind is each.POSITIONAL_OR_KEYWORD:
                yield *at, each.name, "position", position


def schema_facts(schema, at, document, is_input, within=()):
    """What a JSON Schema says, without the names of its definitions, which are internal."""
    yield at
    if not isinstance(schema, dict):
        return
    if (reference := schema.get("$ref")) and reference not in within:
        target = document
        for step in reference.split("/")[1:]:
            target = target[step]
        yield from schema_facts(target, at, document, is_input, (*within, reference))
    if "default" in schema and is_input:
        yield *at, "default", json.dumps(schema["default"], sort_keys=True)
    for value in [schema["const"]] if "const" in schema else schema.get("enum", ()):
        yield *at, "choice", value
    kinds = schema.get("type", [])
    for kind in [kinds] if isinstance(kinds, str) else kinds:
        yield *at, "of type", kind
    for name in schema.get("required", ()) if is_input else ():
        yield *at, name, "required"
    parts = [((*at, name), part) for name, part in schema.get("properties", {}).items()]
    parts += [((*at, "*"), schema[k]) for k in ("items", "additionalProperties") if schema.get(k)]
    parts += [(at, part) for k in ("anyOf", "oneOf", "allOf") for part in schema.get(k, ())]
    if "then" in schema:
        chosen = schema["if"]["properties"].get("type")  # Pools then choose by their provider.
        parts.append(((*at, chosen["const"]) if chosen else at, schema["then"]))
    for place, part in parts:
        yield from schema_facts(part, place, document, is_input, within)


def specs():
    document = json.loads(run("schema --json"))
    yield from schema_facts(document, ("specs",), document, is_input=True)
    # The schema leaves defaults out, so they come from the model that has each `type`.
    for model in set(descendants(pydantic.BaseModel)):
        field = model.model_fields.get("type")
        if field and field.default in document["properties"]["type"]["enum"]:
            yield from default_facts(model, ("specs", field.default))


def default_facts(model, at):
    """As a spec file would give them."""
    defaults = model.model_construct().model_dump(mode="json", warnings=False)
    for name, field in model.model_fields.items():
        value = defaults.get(name)
        for key, part in value.items() if isinstance(value, dict) else ():
            yield *at, name, key, "default", json.dumps(part)
        if name in defaults and not isinstance(value, dict):
            yield *at, name, "default", json.dumps(value)
        for section in models_in(field.annotation):
            yield from default_facts(section, (*at, name))


def models_in(annotation):
    for each in get_args(annotation):
        yield from models_in(each)
    if isinstance(annotation, type(pydantic.BaseModel)):
        yield annotation


def routes(document):
    for path, methods in document["paths"].items():
        # A caller never sees what a part of the path is called.
        for method, operation in methods.items():
            yield (at := ("routes", f"{method.upper()} {re.sub('{[^}]*}', '{}', path)}"))
            for each in operation.get("parameters", ()):
                if each["in"] != "path":
                    place = (*at, f"{each['in']} {each['name']}")
                    yield from schema_facts(each["schema"], place, document, is_input=True)
                    yield *place, "required" if each.get("required") else "accepted"
            bodies = {"request": operation.get("requestBody", {}), **operation["responses"]}
            for name, body in bodies.items():
                yield *at, name
                for content in body.get("content", {}).values():
                    schema = content.get("schema", {})
                    yield from schema_facts(schema, (*at, name), document, name == "request")


def json_facts(value, at):
    yield at
    if isinstance(value, dict):
        for key, part in value.items():
            # These keys are names of nodes, and which node gets a job is no promise.
            yield from json_facts(
                part, (*at, "*" if at[-1] == "gpus" and key in ("a", "b") else key)
            )
    elif isinstance(value, list):
        for part in value:
            yield from json_facts(part, (*at, "*"))
    elif isinstance(value, str) and at[-1] in WORDS:
        yield *at, "value", value
    elif value is not None:
        yield *at, "of type", {str: "string", bool: "boolean"}.get(type(value), "number")


def printed(line):
    name, *rest = line.split()
    line = f"{name} --json {' '.join(rest)}" if name in ("run", "sbatch") else f"{line} --json"
    return list(json_facts(json.loads(run(line)), ("json", line.strip())))


def keys_printed(line):
    """For answers whose state depends on how soon the agent acts."""
    return [fact for fact in printed(line) if "value" not in fact]


def metrics(live):
    text = live.http(f"{live.access['url']}/metrics")[1].decode()
    for family in text_string_to_metric_families(text):
        yield "metrics", family.name, "of type", family.type
        for sample in () if "forecast" in family.name else family.samples:  # They come late.
            for label, value in sample.labels.items():
                yield "metrics", sample.name, label, *[value] * (label in WORDS)


def without_a_server():
    for line in ("", " --compare", " --events events.jsonl"):
        yield from printed(f"simulate scenario.yaml{line}")
    for line in Path("events.jsonl").read_text().splitlines():
        yield from json_facts(json.loads(line), ("json", "simulate --events"))
    yield from printed("simulate --pack --nodes nodes.csv --jobs pods.csv")
    yield from printed("validate -f cluster.yaml")
    yield from printed("sbatch --dry-run --queue lab --selector site=east batch.sh")


def start_work(live):
    """Gives every list an entry and every metric a sample, as far as a few seconds can."""
    yield from printed("diff -f cluster.yaml")
    yield from printed("apply -f cluster.yaml")
    run("secret set key -f traffic.csv")
    server = f'env -0 > replica.env; exec "{sys.executable}" "{ECHO_SERVER}"'
    url = live.serve(run=server, workdir=str(live.folder), gpu=1, selector={"host": "b"})
    assert live.http(url)[0] == 200
    live.submit("gang", "env -0 > gang.env; exec sleep 600", gpu=1, nodes=2, queue="lab", cpu=0.5)
    live.reaches("gang", "running")
    live.sleeper("victim", gpu=1, preemption="evict")
    live.sleeper("urgent", gpu=1, priority=9)
    live.sleeper("notebook", port=8888)
    live.sleeper("resting")
    live.submit("array", "env -0 > array.env", array=1)
    yield from keys_printed("sbatch batch.sh")
    yield from keys_printed("run -d --name brief -- sleep 600")
    for line in (
        "wait batch", "wait array",
        "token create --user ada", "token revoke ada", "token create --user bob",
        "invite c --pool spare", "apply -f cluster.yaml", "delete policy modest",
        "apply -f cluster.yaml",
    ):  # fmt: skip
        yield from printed(line)
    live.reaches("brief", "running")
    for line in ("pause brief", "resume brief", "cancel brief", "pause resting"):
        yield from keys_printed(line)
    live.reaches("brief", "cancelled")
    live.reaches("resting", "paused")
    live.reaches("victim", "pending")
    for name in ("gateway_latency_seconds_count", "budget_spent_ratio", "power_watts"):
        until(lambda name=name: any(fact[1] == f"tidelane_{name}" for fact in metrics(live)))
    until(lambda: "paused" in json.loads(run("top --once --json"))["workloads"])
    until(lambda: json.loads(run("top --once --json"))["services"])
    until(lambda: json.loads(run("report rightsizing --min-time 0s --json")))
    yield from until(lambda: found_while_serving(live, url))


def found_while_serving(live, url):
    """A replica's GPU is serving only if it has had a request since its node last reported."""
    live.http(f"{url}/?sleep=1")
    facts = printed("search H100")
    return any(fact[-1] == "serving" for fact in facts) and facts


def variables():
    for kind in ("gang", "array", "replica", "batch"):
        for entry in Path(f"{kind}.env").read_text().split("\0")[:-1]:
            if (name := entry.partition("=")[0]) not in os.environ:
                yield "variables", kind, name


def python_results(live):
    client = live.client
    detail, [node, _] = client.describe("gang"), client.nodes()
    results = {"describe": detail, "allocation": detail.allocations[0], "event": detail.events[0]}
    results |= {"node": node, "gpu": node.gpus[0], "why": client.why("victim")}
    results |= {"workload": client.workloads()[0], "apply": client.apply(client.specs("queue"))[0]}
    for name, result in results.items():
        fields = [field.name for field in dataclasses.fields(result)]
        for attribute in {*fields, *dir(result)}:
            if not attribute.startswith("_"):
                yield "python", "result", name, attribute


def vocabularies(live):
    """The API types stages and events as plain strings, and no short run shows them all.

    So each is taken to be the enum, whatever its name, that has all the values that were seen.
    """
    details = [live.client.describe(name) for name in ("gang", "resting", "victim", "echo")]
    seen = {
        "stage": {each.stage for detail in details for each in detail.allocations},
        "event": {each.event for detail in details for each in detail.events},
    }
    enums = [{member.value for member in each} for each in descendants(enum.StrEnum)]
    for name, values in seen.items():
        for value in min((each for each in enums if values <= each), key=len, default=values):
            yield "values", name, value


def descendants(base):
    for each in base.__subclasses__():
        yield each
        yield from descendants(each)


def with_a_cluster(folder):
    with Live(folder) as live:
        os.environ.clear()
        os.environ.update(live.env)
        live.start("server", "server", "--port=0")
        for node in "ab":
            flags = f"--name={node}", f"--label=host={node}", "--emulate-gpus=H100:2"
            live.start(node, "agent", *flags, wait=False)
        live.start("gateway", "gateway", "--port=0")
        until(lambda: len(live.client.nodes()) == 2)
        yield from start_work(live)
        for line in READS.split(","):
            yield from printed(line.strip())
        # A forecast has entries only once the clock has passed a multiple of five minutes.
        yield from (fact for fact in printed("forecast echo") if len(fact) <= 3)
        api = f"{live.access['url']}/api/v1"
        yield from routes(json.loads(live.http(f"{api}/openapi.json")[1]))
        for name, status, body in (
            ("missing", *live.http(f"{api}/workloads/nothing")),
            ("refused", *live.http(f"{api}/jobs", b'{"type": "job", "gpu": "many"}')),
            ("unauthenticated", *live.http(f"{api}/nodes", token="")),
        ):
            yield from json_facts(json.loads(body), ("routes", name, status))
        for facts in (metrics(live), variables(), python_results(live), vocabularies(live)):
            yield from facts
        for workload in live.client.workloads():
            live.client.cancel(workload.id)
        until(lambda: not live.client.workloads())


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    for name, text in FILES.items():
        Path(name).write_text(text)
    facts = [*commands(), *python(), *specs(), *without_a_server(), *with_a_cluster(Path.cwd())]
    json.dump(sorted({tuple(map(str, fact)) for fact in facts}), sys.stdout)
