"""Every example in the manual is parsed, and those that need only one machine are run."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

from tidelane.cli.main import make_app
from tidelane.formats.yaml_tree import read_trees
from tidelane.model.specs.parsing import parse_spec

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    found = re.findall(rf"^( *)```{language}\n(.*?)^ *```", page.read_text(), re.M | re.S)
    return [re.sub(f"(?m)^{indent}", "", text) for indent, text in found]


def commands(page):
    """The arguments of each `tidelane` command, up to a pipe or a redirection."""
    for block in blocks(page, "(?:sh|bash|console)"):
        for line in block.replace("\\\n", " ").splitlines():
            if found := re.match(r"(?:\$ |sudo |\w+=\S+ |.*\| )*tidelane (.*)", line):
                words = shlex.split(found[1], comments=True)
                ends = (i for i, word in enumerate(words) if re.match(r"[|<>&;]|\d>", word))
                yield words[: next(ends, None)]


@pytest.fixture(scope="module")
def tidelane():
    return get_command(make_app())


@each_page
def test_commands_exist_and_take_those_options(page, tidelane):
    for words in commands(page):
        command = tidelane
        while hasattr(command, "commands") and words and not words[0].startswith("-"):
            command = command.commands[words.pop(0)]
        if "--help" not in words:
            context = command.make_context(command.name, [], resilient_parsing=True)
            context.resilient_parsing = False
            _, left_over, _ = command.make_parser(context).parse_args(words)
            assert context.allow_extra_args or not left_over


@each_page
def test_specs_and_programs_parse(page):
    for block in blocks(page, "yaml"):
        if re.search(r"^type: ", block, re.M):
            assert [parse_spec(tree.data) for tree in read_trees(block, page.name)]
    for block in blocks(page, "python"):
        assert compile(block, page.name, "exec")


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """The anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)

    assert broken == []


def test_a_new_user_can_type_the_first_pages(live):
    shutil.copytree(ROOT / "examples", live.folder / "examples")
    (live.folder / "train.py").write_text("print('trained')")
    live.env["PATH"] = f"{Path(sys.executable).parent}:{live.env['PATH']}"
    first = ROOT / "docs/getting-started.md"

    for words in commands(first):
        if words[0] == "up":
            live.start("up", *words, "--port=0")
            while "another terminal" not in (line := live.processes["up"].stdout.readline()):
                assert line, live.output("up")
        else:
            done = live.cli(*(word for word in words if (words[0], word) != ("logs", "-f")))
            assert done.returncode == 0, (words, done.stderr)
    for program in blocks(first, "python"):
        subprocess.run([sys.executable, "-c", program], env=live.env, check=True, timeout=120)

    backup, restore, *_ = commands(ROOT / "docs/backups.md")
    assert live.cli(*backup).returncode == 0
    assert live.cli(*restore, env={"TIDELANE_HOME": str(live.folder / "new")}).returncode == 0
