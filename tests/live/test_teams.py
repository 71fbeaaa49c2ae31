import csv
import hashlib
import io
import json
import sqlite3
import tarfile
import threading
from contextlib import closing
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from harness.live import until
from harness.teams import User
from tidelane.model.errors import Refused, Unauthenticated

SECRET = "correct-horse-battery"


@pytest.fixture
def admin(box):
    user = User(box)
    yield user
    for spec in user.client.specs():
        if spec["type"] in ("policy", "grant", "budget", "preset"):
            user.client.delete(spec["type"], spec["name"])


def test_a_token_expires_can_be_revoked_and_is_stored_only_as_a_digest(box, admin):
    brief, ada = User(box, "brief", expires="0.2s"), User(box, "ada")
    assert ada.get("/whoami")["user"] == "ada"

    admin.call("DELETE", "/tokens/ada")

    with pytest.raises(Unauthenticated, match="not known"):
        ada.get("/whoami")
    until(lambda: b"expired" in box.http(f"{brief.url}/api/v1/whoami", token=brief.token)[1])
    assert not any(brief.token.encode() in f.read_bytes() for f in box.home.glob("tidelane.db*"))


def test_a_group_may_be_written_as_in_a_spec_and_is_audited_with_its_token(box, admin):
    ada = User(box, "ada", groups=["group:ml", "ops"])

    assert ada.get("/whoami")["groups"] == ["ml", "ops"]
    assert admin.get("/audit", target="token/")[-1]["detail"] == "member ada in ml, ops"


def test_a_join_token_works_once(box):
    joiner = User(box, "node-7", role="join")

    made = joiner.call("POST", "/tokens/join")

    assert (made["user"], made["role"]) == ("node-7", "agent")
    with pytest.raises(Unauthenticated):
        joiner.call("POST", "/tokens/join")


def test_queues_the_online_tier_and_high_priorities_are_an_admins_to_give(box, admin):
    admin.apply(
        {"type": "queue", "name": "lab", "members": ["group:ml"]},
        {"type": "queue", "name": "vision", "parent": "lab"},
    )
    ada, bob = User(box, "ada", groups=["ml"]), User(box, "bob")
    wish = {"queue": "vision", "tier": "online", "priority": 50}

    with pytest.raises(Refused, match="bob is not a member of vision"):
        bob.submit("train", **wish)
    with pytest.raises(Refused, match=r"(?s)the online tier is.*a priority above 10 is"):
        ada.submit("train", **wish)
    admin.apply({"type": "grant", "name": "g", "to": "group:ml", "online": True, "priority": 50})
    assert ada.submit("train", **wish).priority == 50


def test_a_dataset_names_who_may_use_it(box, admin):
    scans = {"type": "dataset", "name": "scans", "size": "1T", "sources": "/data/scans"}
    admin.apply(scans | {"members": "group:clinic"})
    ada, bob = User(box, "ada", groups=["clinic"]), User(box, "bob")

    with pytest.raises(Refused, match="bob may not use scans"):
        bob.submit("read", data="scans", hold=True)
    assert ada.submit("read", data="scans", hold=True)
    admin.apply(scans)
    assert bob.submit("read", data="scans", hold=True)


@pytest.mark.parametrize(
    "route",
    ["GET logs", "GET link", "POST cancel", "POST pause", "POST resume", "POST history", "DELETE"],
)
def test_a_member_is_kept_from_the_work_of_another(box, route):
    method, _, action = route.partition(" ")
    api, kind = f"{box.access['url']}/api/v1", "service" if action == "history" else "job"
    spec = {"type": kind, "name": kind, "run": "sleep 60", "tier": "offline", "grace": "0s"}
    spec |= {"env": {"PRIVATE": "word"}, "replicas": 0 if kind == "service" else None}
    assert (
        box.http(f"{api}/apply", json.dumps({"specs": [spec]}).encode(), box.token("ada"))[0] == 200
    )
    path = f"workloads/ada:{kind}/{action}" if action else "specs/job/ada:job"
    bob, body = box.token("bob"), b'{"points": [[1, 1]]}' if method == "POST" else None

    assert box.http(f"{api}/{path}", body, bob, method)[0] == 403
    for shown in ("api/v1/workloads/", "dashboard/workloads/", f"api/v1/specs?type={kind}&name="):
        status, answer = box.http(f"{box.access['url']}/{shown}ada:{kind}", token=bob)
        assert (status, b"PRIVATE" in answer) == (403 if "specs" in shown else 200, False)


def test_a_member_can_neither_run_in_nor_learn_of_the_upload_of_another(box):
    ada, bob = User(box, "ada"), User(box, "bob")
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("private.txt"))
    digest = hashlib.sha256(packed.getvalue()).hexdigest()
    box.http(f"{ada.url}/api/v1/uploads/{digest}", packed.getvalue(), ada.token, "PUT")

    for user in (ada, bob):
        user.submit("list", "ls", snapshot=digest, upload=True)

    assert [user.call("POST", f"/uploads/{digest}/keep") for user in (ada, bob)] == [True, False]
    until(lambda: ada.log("list") == "private.txt\n")
    until(lambda: "its snapshot is not on the server" in bob.client.describe("list").reason)


def test_a_secret_reaches_the_job_and_nothing_else(box, admin):
    ada, bob = User(box, "ada"), User(box, "bob")
    assert box.cli("secret", "set", "hf", input=f"{SECRET}\n", env=ada.env).returncode == 0
    line = 'echo "${#HF} $HF"; printf %s "${HF%-*}"; sleep 0.5; echo "-${HF##*-}"'

    job = ada.submit("leaky", line, secrets={"HF": "hf"})
    ada.client.wait(job.id)

    assert ada.log("leaky") == f"{len(SECRET)} {'*' * len(SECRET)}\n{'*' * len(SECRET)}\n"
    shown = [admin.get(path) for path in ("/secrets", "/audit", f"/workloads/{job.id}")]
    assert SECRET not in json.dumps(shown) + box.output("server") + box.output("a")
    assert not any(SECRET.encode() in f.read_bytes() for f in box.home.glob("tidelane.db*"))
    with pytest.raises(Refused, match='bob has no secret "hf"'):
        bob.submit("thief", secrets={"HF": "hf"})


def test_the_audit_log_says_who_changed_what_and_who_tried(box, admin):
    for weight in (1, 2, 2):
        admin.apply({"type": "queue", "name": "audited", "weight": weight})
    box.http(f"{admin.url}/api/v1/specs/queue/audited", token=box.token("eve"), method="DELETE")

    entries = admin.get("/audit", target="queue/audited")

    assert [entry["outcome"] for entry in entries] == ["created", "updated", "forbidden"]
    assert entries[1]["detail"] == "weight: 1.0 -> 2.0"
    assert entries[2]["user"] == "eve"


def test_the_audit_log_names_the_specs_of_a_refused_request(box, admin):
    specs = [{"type": "job", "name": "misspelt", "rnu": "true"}, {"type": "job", "name": ["x"]}]
    with pytest.raises(Refused):
        box.client.apply(specs)

    [entry] = admin.get("/audit", target="job/misspelt")

    assert (entry["target"], entry["outcome"]) == ("job/misspelt, job/?", "refused")


def test_the_audit_log_gives_values_as_a_spec_would(admin):
    admin.apply(
        {"type": "grant", "name": "shown", "to": ["ada", "group:ml"], "online": True},
        {"type": "queue", "name": "shown", "limit": {"H100": 2}},
    )

    assert [entry["detail"] for entry in admin.get("/audit", target="/shown")] == [
        "to: none -> [ada, group:ml]; online: none -> true",
        "limit: none -> {H100: 2}",
    ]


def test_no_change_is_kept_without_its_entry_in_the_audit_log(live):
    live.start("server", "server", "--port=0")
    admin, ada = User(live), User(live, "ada")
    with closing(sqlite3.connect(live.home / "tidelane.db")) as database:
        database.execute(
            "CREATE TRIGGER full BEFORE INSERT ON audit BEGIN SELECT RAISE(ABORT, 'full'); END"
        )
    changes = [
        ("POST", "tokens", {"user": "bob"}),
        ("DELETE", "tokens/ada", None),
        ("PUT", "secrets/hf", {"value": SECRET}),
        ("POST", "apply", {"specs": [{"type": "queue", "name": "unseen"}]}),
    ]

    for method, path, body in changes:
        url = f"{admin.url}/api/v1/{path}"
        assert live.http(url, json.dumps(body).encode(), method=method)[0] >= 500

    assert [token["user"] for token in admin.get("/tokens")][1:] == [ada.get("/whoami")["user"]]
    assert admin.get("/secrets") == admin.get("/specs") == []


def test_rules_hold_alike_for_specs_and_slurm_scripts(box, admin):
    rule = {"type": "policy", "validate": "workload.gpus < 2", "message": "One is enough."}
    admin.apply(
        {**rule, "name": "small"},
        {**rule, "name": "named", "validate": "workload.name != 'job'", "action": "warn"},
        {"type": "policy", "name": "usual", "defaults": {"preset": "gpu-1"}},
    )
    (box.folder / "big.sh").write_text("#!/bin/sh\n#SBATCH --gres=gpu:2\ntrue\n")

    [applied] = admin.apply({"type": "job", "name": "job", "run": "sleep 600"})
    script = box.cli("sbatch", "big.sh")

    assert applied.warnings == ["policy named: One is enough."]
    assert "warning: policy named" in box.cli("run", "--name=job", "--", "true").stderr
    assert box.reaches(applied.id, "running").spec["gpu"] == 1
    assert admin.get("/audit", target="job/job")[-1]["outcome"] == "violation"
    assert script.returncode == 2
    assert "policy small: One is enough." in script.stderr


def test_a_bad_rule_is_refused_with_its_file_line_and_column(box):
    (box.folder / "bad.yaml").write_text("type: policy\nname: bad\nvalidate: workload.gpus <= )\n")

    refused = box.cli("apply", "-f", "bad.yaml")

    assert refused.returncode == 2
    assert refused.stderr.startswith("bad.yaml:3: validate: column 18: Syntax error")


def test_a_rule_is_tried_on_what_runs_and_on_files_without_being_applied(box, admin):
    rule = "type: policy\nname: timed\nvalidate: has(workload.max_duration)\n"
    (box.folder / "rule.yaml").write_text(rule)
    (box.folder / "job.yaml").write_text("type: job\nname: filed\nrun: x\nmax_duration: 1h\n")
    User(box, "ada").submit("endless")

    running = box.cli("policy", "check", "-f", "rule.yaml", "--json")
    away = {"TIDELANE_HOME": str(box.folder / "no-server")}
    filed = box.cli("policy", "check", "-f", "rule.yaml", "-f", "job.yaml", env=away)

    assert running.returncode == 2
    assert [v["workload"] for v in json.loads(running.stdout)["violations"]] == ["ada/endless"]
    assert (filed.returncode, filed.stdout) == (0, "No violations: 1 workload against 1 policy.\n")
    assert admin.client.specs("policy") == []


def test_a_label_stays_text_in_a_statement(box, admin):
    admin.apply({"type": "price", "name": "all", "price": 3600})
    for name, team in (("formula", "=SUM(A1)"), ("escape", "\x1b[2J")):
        admin.submit(name, gpu=1, labels={"team": team})
        box.reaches(name, "running")

    table = box.cli("report", "cost", "--by=label:team").stdout
    rows = csv.DictReader(box.cli("report", "cost", "--by=label:team", "--csv").stdout.splitlines())

    assert "\\x1b[2J" in table
    assert "(idle)" in table
    assert any(row["label:team"] == "'=SUM(A1)" and float(row["cost"]) > 0 for row in rows)


def test_the_statement_of_a_queue_covers_those_below_it_as_its_budget_does(box, admin):
    admin.apply(
        {"type": "queue", "name": "school"}, {"type": "queue", "name": "class", "parent": "school"}
    )
    for queue in ("class", "default"):
        box.reaches(admin.submit(queue, gpu=1, queue=queue).id, "running")

    lines = admin.get("/reports/cost", queue="school", start="2020-01-01")["lines"]

    assert [line["group"] for line in lines] == [{"queue": "class"}]


def test_a_quarter_is_a_period(admin):
    statement = admin.get("/reports/cost", period="2025-Q4")

    assert (statement["start"][:10], statement["end"][:10]) == ("2025-10-01", "2026-01-01")


def test_a_declaration_that_is_likely_a_slip_is_applied_with_a_warning(admin):
    old = {"type": "price", "name": "old", "gpu": "V100", "price": 1, "since": "2020-01-01"}
    assert admin.apply(old)[0].warnings == admin.apply(old)[0].warnings == []

    edited, pool, grant = admin.apply(
        old | {"price": 2},
        {"type": "price", "name": "astray", "pool": "brust", "price": 1},
        {"type": "grant", "name": "astray", "to": "ada", "queue": "labb"},
    )

    assert edited.warnings[0].startswith("it changes statements back to 2020-01-01")
    assert pool.warnings == ['there is no pool "brust", so it prices nothing yet.']
    assert grant.warnings == ['there is no queue "labb", so it grants nothing yet.']
    assert admin.apply(old | {"price": 3, "since": "2021-01-01"})[0].warnings == []


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ({"by": "que"}, 'Did you mean "queue"'),
        ({"timezone": "Mars/Base"}, "is not a time zone"),
        ({"period": "2026-Q5"}, "is not a period"),
        ({"period": "2026-13"}, "is not a date"),
        ({"start": "2026-02-01", "end": "2026-01-01"}, "not before the end"),
        ({"start": "1980-01-01", "every": "day"}, "above the limit of 4000 periods"),
    ],
)
def test_a_statement_that_cannot_be_made_says_why(admin, query, words):
    with pytest.raises(Refused, match=words):
        admin.get("/reports/cost", **query)


def test_search_finds_nodes_gpus_and_workloads(box, admin):
    admin.apply({"type": "node", "name": "a", "labels": {"site": "lab"}})
    admin.submit("failing", "false")
    admin.submit("train", gpu=1, labels={"team": "Computer Vision"})
    [used] = box.reaches("train", "running").gpus["a"]
    box.reaches("failing", "failed")

    def found(query):
        return [hit["name"].split("/")[-1] for hit in admin.get("/search", q=query)["hits"]]

    assert found("model:h100 state:idle site:lab") == [f"a:{1 - used}"]
    assert found("site:lab -kind:gpu") == ["a", "train"]
    assert found("team:'computer v*' gpus>=1") == found("rai") == ["train"]
    assert found("kind:node model:L4|H100 gpu_memory>40GiB") == ["a"]
    assert found("state:failed name:fail*") == ["failing"]
    assert found("gpu>=2") == found("gpu:2") == found("gpu:h100 kind:node") == ["a"]
    assert found("site:moon") == []
    with pytest.raises(Refused, match="needs a number or a size"):
        found("gpus>many")
    with pytest.raises(Refused, match='Did you mean "model"'):
        found("modle:H100")
    with pytest.raises(Refused, match='Did you mean "idle"'):
        found("state:idel")


def test_a_job_that_holds_a_gpu_and_sleeps_is_flagged(admin):
    admin.submit("sleeper", gpu=1)

    def advice():
        found = admin.get("/reports/rightsizing", min_time=1)
        return [each for each in found if each["workload"] == "sleeper"]

    [flag] = until(advice)
    assert (flag["finding"], flag["saving_gpus"]) == ("idle", 1)


@pytest.fixture
def webhook():
    """It fails its first call."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.calls.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(500 if len(server.calls) == 1 else 204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.url = [], f"http://127.0.0.1:{server.server_port}/hook"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def far_from_midnight():
    """A time zone in which no budget's period ends within hours."""
    return "UTC" if 6 <= datetime.now(UTC).hour < 18 else "Etc/GMT-12"


def test_a_spent_budget_stops_work_warns_once_and_holds_over_a_restart(live, webhook):
    admin = User(live.up(gateway=False))
    admin.call("PUT", "/secrets/hook", {"value": webhook.url}, bytes)
    admin.submit("train", gpu=2)
    live.reaches("train", "running")
    budget = {"gpu_hours": 0.0005, "warn_at": [], "action": "stop", "webhook_secret": "hook"}
    admin.apply({"type": "budget", "name": "tiny", "timezone": far_from_midnight(), **budget})

    assert "budget tiny is spent" in live.reaches("train", "cancelled").reason
    until(lambda: len(webhook.calls) == 2)
    [before] = admin.get("/budgets")
    live.kill("server")
    live.start("server")
    admin = User(live)

    assert admin.get("/budgets") == [before]
    assert "budget tiny is spent" in admin.submit("next", gpu=1).reason
    assert {call["id"] for call in webhook.calls} == {webhook.calls[0]["id"]}
    assert len(admin.get("/audit", user="(tidelane)")) == 1
