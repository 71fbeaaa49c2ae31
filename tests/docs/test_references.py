import runpy
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_the_references_say_what_the_code_says():
    for name, text in runpy.run_path(DOCS / "generate.py")["pages"]().items():
        current = (DOCS / "reference" / name).read_text() == text
        assert current, f'{name} is out of date. Run "python docs/generate.py".'
