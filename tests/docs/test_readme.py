import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_table_of_the_manual_leads_to_every_page():
    table = (ROOT / "README.md").read_text().partition("## Manual")[2]
    pages = {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")}

    assert pages - set(re.findall(r"\]\((docs/[^)#]+)", table)) == set()
