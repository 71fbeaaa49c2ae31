"""Input past each limit is refused by name. `benchmarks/limits.py` times the same cases."""

import pytest

from harness import excesses
from tidelane.formats.spec_files import read_specs
from tidelane.formats.traffic import read_traffic
from tidelane.model.errors import Refused

CASES = {
    **{name: (lambda path: read_specs([path]), *case) for name, case in excesses.SPECS.items()},
    **{name: (read_traffic, *case) for name, case in excesses.TRAFFIC.items()},
}


@pytest.mark.parametrize(("read", "make", "limit"), CASES.values(), ids=CASES)
def test_a_file_past_a_limit_is_refused_with_the_limit_named(tmp_path, read, make, limit):
    (path := tmp_path / "input").write_text(make())

    with pytest.raises(Refused, match=f"limit of {limit}"):
        read(path)
    path.unlink()
