import subprocess

from tidelane.agent import scratch


def test_a_tree_of_any_depth_is_removed(tmp_path):
    subprocess.run(["mkdir", "-p", "work/" + "d/" * 1200], cwd=tmp_path, check=True)

    scratch.remove(str(tmp_path / "work"))

    assert not (tmp_path / "work").exists()
