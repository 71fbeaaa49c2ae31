"""One copy, fetched from MinIO or Hugging Face as a node's fetcher does it."""

import json
import os
import random

import pytest

from harness.object_store import KEY_ID, SECRET_KEY
from tidelane.agent.data.copy_folder import CopyFolder
from tidelane.agent.data.fetcher import Fetch, open_remote
from tidelane.model.data_orders import CopyOrder, CopyStage
from tidelane.model.errors import TidelaneError

MIB = 1 << 20
BIG = random.Random(0).randbytes(12 * MIB)
MODEL = "hf://sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def folder(tmp_path):
    return CopyFolder(tmp_path)


def fetch(folder, location, endpoint=None, secret=SECRET_KEY, size_mib=64, **fields):
    keys = {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": secret} if secret else {}
    source = {"location": location, "endpoint": endpoint, "credentials": keys, **fields}
    order = CopyOrder("key", CopyStage.FETCHING, 0, size_mib, **source)
    Fetch(folder, order, open_remote(order)).run()
    assert folder.is_intact()
    files = (path for path in folder.files.rglob("*") if path.is_file())
    return {str(path.relative_to(folder.files)): path.read_bytes() for path in files}


def test_a_prefix_is_a_folder_and_one_object_is_a_file_in_one(minio, folder):
    files = {"a b/ü.txt": b"one", "empty": b"", "z": b"two"}
    for name, data in (*files.items(), ("sub/", b"")):
        minio.put(f"tree/{name}", data)
    minio.put("tree-of-others/x", b"no")
    assert fetch(folder, "s3://corpus/tree", minio.url) == files
    assert fetch(folder, "s3://corpus/tree/z", minio.url) == {"z": b"two"}
    assert list(fetch(folder, "s3://corpus/tree/", minio.url, include=("*.txt",))) == ["a b/ü.txt"]


def test_a_cut_transfer_resumes(minio, wire, folder):
    minio.put("cut/big", BIG)
    wire.fault, wire.after = "cut", 5 * MIB
    assert fetch(folder, "s3://corpus/cut", wire.url) == {"big": BIG}
    assert wire.struck.is_set()
    assert wire.carried < 15 * MIB


@pytest.mark.parametrize("cuts", [(), (5, 10), (5, 11)], ids=["whole", "even", "uneven"])
def test_a_file_that_arrives_damaged_is_never_used(minio, wire, folder, cuts):
    name, ends = f"damaged{sum(cuts)}", [0, *(cut * MIB for cut in cuts), len(BIG)]
    if cuts:
        minio.put_in_parts(f"{name}/big", [BIG[a:b] for a, b in zip(ends, ends[1:])])  # noqa: B905, RUF007
    else:
        minio.put(f"{name}/big", BIG)
    wire.fault, wire.after = "flip", 7 * MIB
    with pytest.raises(TidelaneError, match="big arrived damaged"):
        fetch(folder, f"s3://corpus/{name}", wire.url)
    assert not folder.is_intact()
    assert not os.listdir(folder.files)
    wire.fault = None
    assert fetch(folder, f"s3://corpus/{name}", wire.url) == {"big": BIG}


def test_only_the_damaged_file_of_a_copy_is_fetched_again(minio, wire, folder):
    minio.put("mend/big", BIG)
    minio.put("mend/small", b"right")
    fetch(folder, "s3://corpus/mend", minio.url)
    small = folder.files / "small"
    before = small.stat()
    small.chmod(0o644)
    small.write_bytes(b"wrong")
    os.utime(small, ns=(before.st_atime_ns, before.st_mtime_ns))
    os.link(folder.files / "big", folder.path / "a link")
    assert not folder.is_intact()
    assert fetch(folder, "s3://corpus/mend", wire.url) == {"big": BIG, "small": b"right"}
    assert wire.carried < MIB


@pytest.mark.parametrize(
    ("location", "fields", "reason"),
    [
        ("s3://nowhere/x", {}, "s3://nowhere/x: there is no such bucket"),
        ("s3://corpus/nothing", {}, "s3://corpus/nothing: it has no files"),
        ("s3://corpus/two", {"secret": "wrong-key"}, "the secret key is wrong"),
        ("s3://corpus/two", {"secret": None}, "access is denied"),
        ("s3://corpus/two", {"size_mib": 1}, "holds 2MiB, and the dataset's size is 1MiB"),
    ],
)
def test_each_fault_has_one_clear_reason(minio, folder, location, fields, reason):
    minio.put("two/x", BIG[: 2 * MIB])
    with pytest.raises(TidelaneError, match=reason):
        fetch(folder, location, minio.url, **fields)


def test_a_model_comes_from_hugging_face_and_resumes(folder):
    include = ("*config.json", "vocab.txt")
    files = fetch(folder, MODEL, include=include)
    assert json.loads(files["config.json"])["model_type"] == "bert"
    assert "1_Pooling/config.json" in files
    remote = open_remote(CopyOrder("key", CopyStage.FETCHING, 0, 1, location=MODEL))
    [vocabulary] = [file for file in remote.files() if file.name == "vocab.txt"]
    assert b"".join(remote.read(vocabulary, 1000)) == files["vocab.txt"][1000:]
    assert not remote.matches(vocabulary, folder.files / "config.json")


def test_a_file_that_was_added_to_a_copy_is_found_and_removed(minio, folder):
    minio.put("shards/0.tar", b"right")
    fetch(folder, "s3://corpus/shards", minio.url)
    (folder.files / "1.tar").write_text("a job's own")
    assert not folder.is_intact()
    assert fetch(folder, "s3://corpus/shards", minio.url) == {"0.tar": b"right"}
