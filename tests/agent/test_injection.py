import ast
import subprocess
import sys
from pathlib import Path

import pytest

from tidelane.agent import injection
from tidelane.model.protocol import Launch


def python(folder, code, *flags, own_path=None):
    env = {"PYTHONPATH": str(own_path)} if own_path else {}
    if folder:
        folder.mkdir(exist_ok=True)
        env |= injection.install(folder, Launch("id", "name", "owner", (), env, None, (), 0))
    command = [sys.executable, *flags, "-c", code]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


@pytest.mark.parametrize("flags", [(), ("-I",), ("-S",)])
def test_a_program_has_the_path_and_the_modules_that_it_would_have_had(tmp_path, flags):
    code = "import sys; print(*sorted(sys.modules), *sys.path)"
    added = set(python(tmp_path, code, *flags).split()) - set(python(None, code, *flags).split())

    site = {str(tmp_path / "site")} if "-S" in flags else set()
    assert added <= {"sitecustomize", "_tidelane_injection", "__future__", *site}


def test_a_jobs_own_sitecustomize_runs_once_and_is_the_one_that_it_imports(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('ran'); ANSWER = 42")
    code = "import sitecustomize; print(sitecustomize.ANSWER)"

    assert python(tmp_path / "control", code, own_path=tmp_path).split() == ["ran", "42"]


def test_the_sitecustomize_has_no_syntax_that_an_old_python_lacks(tmp_path):
    python(tmp_path, "pass")
    tree = ast.parse(Path(tmp_path, "site", "sitecustomize.py").read_text())

    newer = ast.JoinedStr | ast.NamedExpr | ast.AnnAssign | ast.arg | ast.ImportFrom
    assert not [node for node in ast.walk(tree) if isinstance(node, newer)]
