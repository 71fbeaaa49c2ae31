import pytest

from tidelane.agent.memory_limits import framework_env
from tidelane.agent.plugin.guest import REPORT_FILE, Grant
from tidelane.agent.plugin.host import Plugin, Report
from tidelane.model.protocol import Launch, LaunchSpec, Serving
from tidelane.model.units import GIB


def launch(env=None, serving=None, **spec):
    spec = LaunchSpec(**spec)
    return Launch("id", "name", "owner", (), env or {}, None, (0,), 0, serving=serving, spec=spec)


@pytest.mark.parametrize(
    ("job", "granted_gib", "for_jax"),
    [
        (launch(), 21, {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.2500"}),
        (launch(), 72, {}),
        (launch({"XLA_CLIENT_MEM_FRACTION": "0.1"}), 21, {}),
        (launch(image="alphafold"), 21, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}),
    ],
)
def test_jax_is_limited_only_where_that_is_needed_and_safe(job, granted_gib, for_jax):
    env = framework_env(job, Grant(granted_gib * GIB, 80 * GIB, 80 * GIB, 1))

    assert env == {"TF_FORCE_GPU_ALLOW_GROWTH": "true", **for_jax}


@pytest.mark.parametrize(("image", "loaded"), [("vllm/vllm-openai", True), ("my/app", False)])
def test_only_a_model_servers_image_has_its_python_path_replaced(tmp_path, image, loaded):
    env = Plugin(tmp_path).install(launch(serving=Serving(None, 0), image=image), {})

    assert ("PYTHONPATH" in env) == loaded


def test_nonsense_in_a_replicas_report_is_left_out(tmp_path):
    (plugin := Plugin(tmp_path)).install(launch(serving=Serving(None, 0)), {})
    lines = [b"\xff", b"[]", b'{"weights_mib": 9}', b'{"weights_mib": 99999999999}', b'{"refusal']

    (tmp_path / "plugin" / REPORT_FILE).write_bytes(b"\n".join(lines))

    assert plugin.report() == Report(weights_mib=9)
