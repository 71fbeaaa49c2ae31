import pytest

from tidelane.agent import containers
from tidelane.model.errors import TidelaneError
from tidelane.model.protocol import Launch, LaunchSpec


def test_podman_is_given_gpus_only_where_a_cdi_file_names_them(tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "CDI_FOLDERS", [tmp_path])
    launch = Launch("job", "job", "root", (), {}, None, (0,), 0, spec=LaunchSpec("pytorch"))

    def command():
        return containers.run_command(
            "podman", tmp_path, launch, {"CUDA_VISIBLE_DEVICES": "3"},
            account=None, own_folders=[], workdir=None, memory_mib=0,
        )  # fmt: skip

    with pytest.raises(TidelaneError, match="nvidia-ctk cdi generate"):
        command()
    (tmp_path / "nvidia.yaml").write_text("kind: nvidia.com/gpu")
    assert "--device=nvidia.com/gpu=3" in command()
