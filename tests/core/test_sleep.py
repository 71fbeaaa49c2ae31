import pytest

from harness.core import Cluster, node, service
from tidelane.model.errors import Refused


@pytest.mark.parametrize(
    ("offload", "run", "named"),
    [
        ("vllm", "vllm serve m --port $PORT", "--enable-sleep-mode"),
        ("vllm", ["vllm", "serve", "m", "--enable_sleep_mode"], None),
        ("vllm", "vllm serve --config chat.yaml", None),
        ("vllm", "vllm serve m $FLAGS", None),
        ("vllm", "./start-vllm.sh", None),
        ("sglang", "python -m sglang.launch_server --enable-memory-saver", "-cpu-backup"),
    ],
)
def test_a_flag_that_the_command_plainly_lacks_is_named_as_it_is_applied(offload, run, named):
    [result] = Cluster(node("a")).submit(service("chat", offload=offload, run=run))

    assert [named in warning for warning in result.warnings] == [True] * bool(named)


def test_a_service_too_large_for_a_node_is_told_to_span_several():
    with pytest.raises(Refused, match='"nodes: 2"'):
        Cluster(node("a", gpus=4)).submit(service("chat", gpus=8))
