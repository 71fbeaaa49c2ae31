import pytest

from harness.evictions import Evictions


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, stacks_env):
    with Evictions(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster.open(stacks_env)


def test_accelerate_launch_forms_one_world(cluster, tmp_path):
    log = cluster.train(tmp_path, "accelerate launch $SCRIPTS/world.py accelerate", nodes=2)

    assert "0: total 3" in log
    assert "1: total 3" in log


def test_the_deepspeed_launcher_forms_one_world_and_passes_arguments_on(cluster, tmp_path):
    log = cluster.train(tmp_path, "deepspeed $SCRIPTS/world.py 'a  $b'", nodes=2)

    assert "0: total 3 with --local_rank=0 a  $b" in log
    assert "1: total 3 with --local_rank=0 a  $b" in log
