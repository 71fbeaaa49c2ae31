"""A real server and agents, with MinIO as the bucket."""

import hashlib
import json
import random
import shutil
import socket
import tempfile
from pathlib import Path

import pytest

from harness.live import Live, until
from harness.object_store import KEY_ID, SECRET_KEY

MIB = 1 << 20
BIG = random.Random(1).randbytes(12 * MIB)
KEYS = {"AWS_ACCESS_KEY_ID": "key-id", "AWS_SECRET_ACCESS_KEY": "key"}


@pytest.fixture(scope="module")
def live():
    folder = Path(tempfile.mkdtemp(prefix="tidelane-data-"))
    folder.chmod(0o755)
    with Live(folder) as cluster:
        cluster.start("server", "server", "--port=0")
        for site in ("lab", "cloud"):
            flags = (f"--name={site}", f"--label=site={site}", "--no-gpus", "--cache-size=40MiB")
            own = {"TIDELANE_CHECKPOINT_ROOT": str(folder / f"disk-of-{site}")}
            cluster.start(site, "agent", *flags, f"--cache-dir={folder}/cache", env=own)
        for name, value in (("key-id", KEY_ID), ("key", SECRET_KEY)):
            set_secret(cluster, name, value)
        yield cluster
    shutil.rmtree(folder)


def set_secret(live, name, value):
    url, body = f"{live.access['url']}/api/v1/secrets/{name}", json.dumps({"value": value})
    assert live.http(url, body.encode(), method="PUT")[0] < 300


def declare(live, name, endpoint, size="16MiB", secrets=KEYS):
    source = {"location": f"s3://corpus/{name}", "endpoint": endpoint, "secrets": secrets}
    live.client.apply([{"type": "dataset", "name": name, "size": size, "sources": [source]}])


def submit(live, name, data, then="true"):
    run = f'sha256sum "$TIDELANE_DATA_{data.upper()}/big"; {then}'
    live.submit(name, run, data=data, selector={"site": "lab"})


def read_by(live, name):
    digest, path = until(lambda: live.log(name)).split()
    assert digest == hashlib.sha256(BIG).hexdigest()
    return Path(path)


def test_a_fetch_resumes_after_the_agent_is_killed_and_damage_is_mended(live, minio, wire):
    minio.put("c4/big", BIG)
    declare(live, "c4", wire.url)
    wire.fault, wire.after = "stall", 9 * MIB
    submit(live, "first", "c4")
    until(lambda: sum(p.stat().st_size for p in live.folder.glob("cache/*/*/partial/*")) > 6 * MIB)
    assert "c4 is being fetched to lab" in live.client.describe("first").reason
    live.kill("lab")
    wire.fault = None
    live.start("lab")
    path = read_by(live, "first")
    assert wire.carried < 16 * MIB
    live.reaches("first", "succeeded")

    path.chmod(0o644)
    with path.open("r+b") as file:
        file.write(b"damage")
    submit(live, "second", "c4")
    assert read_by(live, "second") == path
    [shown] = json.loads(live.cli("datasets", "c4", "--json").stdout)
    assert [(copy["node"], copy["state"]) for copy in shown["copies"]] == [("lab", "ready")]


def test_a_full_cache_evicts_nothing_in_use_even_over_restarts(live, minio):
    for name in "xyz":
        minio.put(f"{name}/big", BIG)
        declare(live, name, minio.url)
    for name in "xy":
        submit(live, name, name, "exec sleep 600")
    x, y = read_by(live, "x"), read_by(live, "y")
    submit(live, "z", "z")
    for daemon in ("lab", "server"):
        live.kill(daemon)
    live.start("server", "server", f"--port={live.access['url'].rpartition(':')[2]}")
    live.start("lab")
    until(lambda: "caches full" in live.client.describe("z").reason)
    assert x.read_bytes() == y.read_bytes() == BIG
    live.client.cancel("y")
    read_by(live, "z")
    assert (x.exists(), y.exists()) == (True, False)
    assert sum(path.stat().st_size for path in live.folder.glob("cache/**/big")) <= 40 * MIB
    live.client.cancel("x")
    live.reaches("x", "cancelled")


def test_an_unreachable_bucket_is_one_reason_and_other_work_goes_on(live):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        declare(live, "far", f"http://127.0.0.1:{closed.getsockname()[1]}")
        submit(live, "stuck", "far")
        reason = "far cannot be fetched to lab: s3://corpus/far: its server cannot be reached"
        until(lambda: live.client.describe("stuck").reason == reason)
        live.submit("other", "true", selector={"site": "lab"})
        live.reaches("other", "succeeded")
        live.client.cancel("stuck")


def test_a_wrong_key_is_named_but_not_shown_and_a_mended_one_takes_effect(live, minio):
    minio.put("locked/big", BIG)
    set_secret(live, "other-key", "not-the-right-key")
    declare(live, "locked", minio.url, secrets=KEYS | {"AWS_SECRET_ACCESS_KEY": "other-key"})
    submit(live, "locked", "locked")
    until(lambda: "the secret key is wrong" in live.client.describe("locked").reason)
    set_secret(live, "other-key", SECRET_KEY)
    read_by(live, "locked")
    for path in (path for path in live.folder.rglob("*") if path.is_file()):
        assert b"not-the-right-key" not in path.read_bytes(), path
        assert SECRET_KEY.encode() not in path.read_bytes(), path


def test_a_folder_of_a_site_is_read_in_place(live):
    (folder := live.folder / "lustre").mkdir()
    source = {"location": str(folder), "site": "cloud"}
    live.client.apply([{"type": "dataset", "name": "in-place", "size": "1T", "sources": [source]}])
    live.submit("reader", "echo $TIDELANE_NODE $TIDELANE_DATA_IN_PLACE", data="in-place")
    assert until(lambda: live.log("reader")).split() == ["cloud", str(folder)]


def test_checkpoints_follow_a_job_to_another_site(live, minio):
    script = """
        cd "$TIDELANE_CHECKPOINT_DIR"
        if [ -e last ]; then echo "resumed on $TIDELANE_NODE from $(cat last/state)"; exit; fi
        trap 'mkdir step-7; echo $TIDELANE_NODE >step-7/state; ln -s step-7 last; exit 143' TERM
        echo started; sleep 600 & wait
    """
    env = {"AWS_ENDPOINT_URL": minio.url}
    live.submit("train", script, checkpoints="s3://corpus/saved", secrets=KEYS, env=env)
    until(lambda: "started" in live.log("train"))
    [first] = live.client.describe("train").gpus
    live.kill(first)
    live.start(first)
    assert live.cli("drain", first).returncode == 0
    live.reaches("train", "succeeded")
    [second] = {"lab", "cloud"} - {first}
    assert f"resumed on {second} from {first}" in live.log("train")
    assert live.cli("undrain", first).returncode == 0


def test_a_job_does_not_start_without_its_checkpoints(live, minio):
    env = {"AWS_ENDPOINT_URL": minio.url}
    live.submit("lost", "echo ran", checkpoints="s3://nowhere/saved", secrets=KEYS, env=env)
    until(lambda: "there is no such bucket" in live.client.describe("lost").reason)
    assert "ran" not in live.log("lost")
    live.client.cancel("lost")
