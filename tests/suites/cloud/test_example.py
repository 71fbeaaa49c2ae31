import subprocess
import sys
from pathlib import Path

from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from tidelane.model.specs.schema import json_schema

EXAMPLE = Path(__file__).parents[3] / "examples" / "fleet"


def test_the_schema_takes_the_example_and_finds_a_typo():
    Draft202012Validator.check_schema(schema := json_schema())
    validator = Draft202012Validator(schema)

    for path in EXAMPLE.rglob("*.yaml"):
        for spec in YAML(typ="safe").load_all(path):
            validator.validate(spec)
    assert not validator.is_valid({"type": "job", "name": "a", "gpus": 8})


def test_the_example_passes_its_own_check_by_renting():
    shown = subprocess.check_output([sys.executable, EXAMPLE / "check.py"], text=True)

    assert "a rent of 0.00" not in shown
