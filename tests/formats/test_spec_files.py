import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidelane import Refused
from tidelane.formats.spec_files import read_specs, to_yaml
from tidelane.model import units

JOB = "type: job\nname: train\nrun: python train.py\n"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "train.yaml").write_bytes(text.encode(encoding))
        return [document.spec for document in read_specs([tmp_path / "train.yaml"])]

    return read


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gpus: 1", 'train.yaml:4: gpus: there is no such field. Did you mean "gpu"?'),
        ("gpu: 1.5", "train.yaml:4: gpu: 1.5 mixes whole GPUs and a fraction"),
        ("memory: 64", "train.yaml:4: memory: '64' is not a size. Write it with a unit"),
        ("grace: soon", "train.yaml:4: grace: 'soon' is not a duration"),
        ("nodes: 4..2", "train.yaml:4: nodes: '4..2' runs backwards. Write 2..4."),
        ("preemption: kill", "train.yaml:4: preemption: 'kill' is not a choice"),
        ("name: again", "train.yaml:4: name: it is given twice (also on line 2)"),
        ("env:\n  A: [1]", "train.yaml:5: env.A: expected a single value"),
        ("env: {A: 1", "this is not valid YAML"),
        (
            "---\ntype: jbo",
            "train.yaml:5: type: 'jbo' is not a type of spec. Did you mean \"job\"?",
        ),
    ],
)
def test_a_bad_spec_is_refused_with_its_place_and_cause(read, line, message):
    with pytest.raises(Refused) as refusal:
        read(JOB + line)

    assert message in str(refusal.value)


@pytest.mark.parametrize("end", ["", "---\ntype: simulation\nuntil: 1d"])
def test_a_scenario_gets_one_pointer_to_the_simulator(read, end):
    jobs = (f"type: job\nname: {name}\nsimulate: {{duration: 1h}}\n" for name in "ab")

    with pytest.raises(Refused) as refusal:
        read("---\n".join(jobs) + end)

    assert ['"tidelane simulate"' in p.message for p in refusal.value.problems] == [True]
    assert read(JOB + "simulate: {duration: 1h}")


def test_values_mean_what_their_author_meant(read):
    [spec] = read(JOB + "gpu: 4090:2\nmax_duration: 1:30:00\nenv: {PY: 3.10, ID: 007, NO: no}")

    assert (spec.gpu.models, spec.gpu.count) == (("4090",), 2)
    assert spec.max_duration == 90 * units.MINUTE
    assert spec.env == {"PY": "3.10", "ID": "007", "NO": "no"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_from_windows_reads_like_a_clean_one(read, encoding):
    assert read(JOB.replace("\n", "\r\n"), encoding) == read(JOB)


def test_a_written_spec_reads_back_the_same(read, tmp_path):
    specs = read(JOB + "gpu: h100|H200:0.5\nmemory: 1.5G\ngrace: 1.25s\nnodes: 1..4\nworkdir: sub")

    assert specs[0].workdir == str(tmp_path / "sub")
    assert read(to_yaml(spec.written() for spec in specs)) == specs


def test_aliases_cannot_blow_a_small_file_up(read):
    levels = "".join(f"l{n}: &l{n} [{f'*l{n - 1}, ' * 10}]\n" for n in range(1, 12))

    with pytest.raises(Refused, match="limit"):
        read(f"l0: &l0 [x]\n{levels}")


@given(st.integers(0, 365 * units.DAY))
def test_a_duration_survives_being_written(ns):
    assert units.parse_duration(units.format_duration(ns)) == ns
