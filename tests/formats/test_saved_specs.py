import pytest

from tidelane.formats.spec_files import read_specs
from tidelane.model.errors import Refused

CLEAN = "type: job\nname: a\nrun: x\ngpu: 4090:2\ncpu: 0.5\npriority: 5\npreemption: evict\n"
CLEAN += "gpu_memory: 1.5GiB\nmax_duration: 1:30:00\n"


def read(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    return read_specs([tmp_path / "a.yaml"])[0].spec


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("type: job", "Type: JOB"),
        ("gpu_memory: 1.5GiB", "GPU-Memory: 1,5 gib"),
        ("0.5", "0,5"),
        ("priority: 5", 'priority: "5"'),
        ("evict", "Evict"),
        ("1:30:00", "1 hour 30 min"),
        (CLEAN, f"```yaml\n{CLEAN}```\n"),
    ],
)
def test_other_spellings_give_the_same_spec(tmp_path, old, new):
    assert read(tmp_path, CLEAN.replace(old, new)) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("0.5", "1,000", "a.yaml:5: cpu: '1,000' is not an amount"),
        ("1:30:00", "1:30", "a.yaml:9: max_duration: '1:30' is not a duration"),
        ("type: job", "type:\xa0job", "Line 1 has a no-break space"),
        ("cpu: 0.5", "cpu: 0.5\nCPU: 1", "a.yaml:6: CPU: there is no such field"),
    ],
)
def test_what_is_in_doubt_is_refused(tmp_path, old, new, complaint):
    with pytest.raises(Refused, match=complaint):
        read(tmp_path, CLEAN.replace(old, new))
