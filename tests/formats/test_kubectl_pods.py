import json

import pytest

from tidelane.formats.job_traces import read_job_trace
from tidelane.model.errors import Refused


def pod(name, state, gpus="2", owner="Job", created="09:00"):
    """With `state` as a kubelet reports it, but that its times are those of one day."""
    times = {
        stage: {key: at if "T" in at else f"2026-03-02T{at}:00Z" for key, at in facts.items()}
        for stage, facts in state.items()
    }
    return {
        "metadata": {
            "name": name,
            "namespace": "vision",
            "creationTimestamp": f"2026-03-02T{created}:00Z",
            "ownerReferences": [{"kind": owner, "name": name}],
        },
        "spec": {"containers": [{"resources": {"limits": {"nvidia.com/gpu": gpus}}}, {}]},
        "status": {"containerStatuses": [{"state": times}]},
    }


ENDED = {"terminated": {"startedAt": "10:00", "finishedAt": "12:00"}}


@pytest.fixture
def read(tmp_path):
    def read_list(*items):
        listing = {"apiVersion": "v1", "items": items, "kind": "List"}
        (tmp_path / "pods.json").write_text(json.dumps(listing, indent=4))
        return read_job_trace(tmp_path / "pods.json")

    return read_list


def test_a_batch_pod_is_a_job_for_as_long_as_it_ran(read):
    running = pod("running", {"running": {"startedAt": "11:30"}}, gpus="8", created="09:01")

    jobs = read(running, pod("ended", ENDED))

    assert [(job.name, job.submit_s, job.duration_s, job.gpus, job.owner) for job in jobs] == [
        ("ended", 0, 7200, 2, "vision"),
        ("running", 60, 1800, 8, "vision"),
    ]


def test_servers_and_pods_that_never_ran_on_a_gpu_are_left_out(read, caplog):
    never = {"terminated": {"startedAt": "1970-01-01T00:00:00Z", "finishedAt": "12:00"}}

    jobs = read(
        pod("vllm", ENDED, owner="ReplicaSet"),
        pod("cpu", ENDED, gpus="0"),
        pod("pending", {"waiting": {}}),
        pod("start-error", never),
    )

    assert jobs == []
    assert "no batch pod in it ran on a GPU" in caplog.text


@pytest.mark.parametrize(
    ("item", "complaint"),
    [
        (pod("greedy", ENDED, gpus="1e9"), 'pod greedy asks for "1e9" GPUs'),
        (pod("late", ENDED, created="25:00"), r"items\[0\].metadata.creationTimestamp"),
        (pod("a-job", ENDED) | {"spec": {"template": {}}}, "Export it with: kubectl get pods"),
    ],
)
def test_a_list_that_cannot_be_read_is_refused_with_the_place(read, item, complaint):
    with pytest.raises(Refused, match=f"pods.json.*{complaint}"):
        read(item)
