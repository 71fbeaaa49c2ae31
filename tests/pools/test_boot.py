import subprocess

from tidelane.model.specs.parsing import parse_spec
from tidelane.pools.boot import boot_script


def test_max_duration_counts_from_the_end_of_the_boot(tmp_path):
    for name, line in (("date", "echo 5000"), ("tidelane", 'echo "$@"; read word; echo $word')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    spec = parse_spec({"type": "pool", "name": "p", "provider": "ec2", "max_duration": "1h"})

    script = boot_script(spec, None, "secret")

    shown = subprocess.check_output(["/bin/sh", "-c", script], env={"PATH": tmp_path}, text=True)
    assert shown == "join --no-gpus --expires-at=8600 -\nsecret\n"
