import pytest

from tidelane.model.errors import Refused
from tidelane.model.specs.parsing import parse_spec

EC2 = {"type": "pool", "name": "p", "provider": "ec2", "instance_type": "g5.xlarge", "image": "a"}


def faults(**fields):
    with pytest.raises(Refused) as refusal:
        parse_spec(EC2 | fields).check_runnable()
    return [problem.field for problem in refusal.value.problems]


def test_a_wrong_market_is_one_fault():
    assert faults(spot="maybe") == ["spot"]
    assert [parse_spec(EC2 | {"spot": word}).spot for word in (True, "Prefer")] == [True, "prefer"]


def test_a_pool_whose_nodes_would_always_come_too_late_is_refused():
    assert faults(lead_time="30m") == ["lead_time"]
    parse_spec(EC2 | {"lead_time": "30m", "start_timeout": "1h"}).check_runnable()


def test_a_field_of_another_provider_is_refused_by_name():
    with pytest.raises(Refused, match="partition: it is for slurm pools, not ec2"):
        parse_spec(EC2 | {"partition": "gpu"})


def test_a_provider_is_found_in_any_letter_case_and_brings_its_defaults():
    spec = parse_spec({"type": "pool", "name": "p", "Provider": "Slurm"})

    assert (spec.provider, spec.nodes.written(), spec.shared_files) == ("slurm", "0..1", True)


def test_a_wrong_field_does_not_make_faults_of_the_defaults():
    assert faults(price=-1) == ["price"]
    assert faults(provider="gcp") == ["provider"]


@pytest.mark.parametrize(
    ("address", "message"),
    [("https://bmc-0/", "bmc.b: it is also the address of a"), ("ipmi://b:x", "Write https://")],
)
def test_a_repeated_or_garbled_bmc_address_is_refused(address, message):
    lab = {"type": "pool", "name": "lab", "provider": "hosts", "bmc_password_file": "/password"}

    with pytest.raises(Refused, match=message):
        parse_spec(lab | {"bmc": {"a": "https://bmc-0", "b": address}}).check_runnable()
