"""The client of Slurm's commands repeats two rules, to start faster. They must stay the same."""

import itertools
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidelane.batch import remote
from tidelane.cli import slurm_client
from tidelane.formats.sbatch.job import read_job

NAMES = ["HF", "_", "TOKEN", "key", "S", "PAT", "PATH", "AUTH", "PASS", "WORD"]
VALUES = ["http", "://", "me", ":", "@", "/", " "]


@given(
    *(st.lists(st.sampled_from(s), min_size=1, max_size=7).map("".join) for s in (NAMES, VALUES))
)
def test_it_withholds_the_variables_that_sbatch_holds_back(name, value):
    job = read_job("#!/bin/sh\ntrue\n", "job")
    for env in ({f"X{name}": "1"}, {"X": value}, {"X": f"a://me:{value}@b"}):
        assert remote._is_credential(*next(iter(env.items()))) == bool(job.inherited(env)[1])


@pytest.mark.parametrize("current", [None, "local", "lab"])
def test_it_finds_the_server_that_tidelane_finds(current, tmp_path, monkeypatch):
    local = {"url": "https://local", "token": "one", "ca_file": "local.pem"}
    lab = {"url": "https://a,https://b", "token": "two", "ca_file": None}
    (tmp_path / "client.json").write_text(json.dumps(local))
    if current:
        logins = {"current": current, "clusters": {"lab": lab}}
        (tmp_path / "clusters.json").write_text(json.dumps(logins))
    choices = {
        "URL": ["", "http://other/", "https://local"],
        "TOKEN": ["", "three"],
        "CA_FILE": ["", "own.pem"],
        "CLUSTER": ["", "local", "lab"],
        "HOME": [str(tmp_path)],
    }
    answered = 0
    for values in itertools.product(*choices.values()):
        env = {f"TIDELANE_{name}": value for name, value in zip(choices, values, strict=True)}
        monkeypatch.setattr(os, "environ", env)
        if usual := slurm_client.usual_access():
            assert usual == slurm_client.found_access(), env
            answered += 1
    assert answered > 15
