"""The pods of work that names data."""

import msgspec
import pytest

from harness.core import Cluster, job, node
from tidelane.model.errors import Refused
from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.client.objects import Node, PodTemplate
from tidelane.pools.kubernetes.controller.manifests import pod_for
from tidelane.server.launch.data import with_data
from tidelane.server.launch.environment import launch_of


def pod_of(host_paths="/lustre", **fields):
    cluster = Cluster(node("a"))
    c4 = {"type": "dataset", "name": "c4", "size": "1T", "sources": "/lustre/c4"}
    cluster.run(c4, job("train", run="train", **fields))
    state, [member] = cluster.state, cluster.allocations("train")
    on = msgspec.convert({"metadata": {"name": "a", "labels": {label_keys.POOL: "k"}}}, Node)
    metadata = {"namespace": "ml", "annotations": {label_keys.HOST_PATHS: host_paths}}
    body = {"spec": {"containers": [{"image": "trainer"}]}}
    template = msgspec.convert({"metadata": metadata, "template": body}, PodTemplate)
    launch = with_data(state, member, launch_of(state, member))
    return pod_for(launch, cluster.workload("train").spec, member.id, [member], on, template)[
        "spec"
    ]


def test_a_sites_folder_is_mounted_read_only_and_named():
    pod = pod_of(data="c4")
    [main], [volume] = pod["containers"], pod["volumes"]
    assert volume["hostPath"] == {"path": "/lustre/c4"}
    assert [(m["mountPath"], m["readOnly"]) for m in main["volumeMounts"]] == [("/lustre/c4", True)]
    assert {"name": "TIDELANE_DATA_C4", "value": "/lustre/c4"} in main["env"]


def test_what_a_pod_cannot_have_is_refused():
    with pytest.raises(Refused, match="does not open /lustre/c4 to pods"):
        pod_of(host_paths="", data="c4")
    with pytest.raises(Refused, match="cannot send its checkpoints"):
        pod_of(checkpoints="s3://runs")
