"""Whatever a release offered is still there. `surface.py` finds that out by running both."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

SURFACE = Path(__file__).with_name("surface.py")
TESTS = Path(__file__).parents[2]
AREAS = ("commands", "json", "metrics", "python", "routes", "specs", "values", "variables")


def surface_of(version, folder):
    env = os.environ | {"PYTHONPATH": f"{version}:{TESTS}"}
    facts = subprocess.check_output([sys.executable, SURFACE, folder], env=env)
    return set(map(tuple, json.loads(facts)))


def breaks(old, new):
    """What is gone, and what old callers must now give. To require less breaks nobody."""
    had, has = prefixes(old), prefixes(new)
    gone = {fact for fact in had - has if fact[-1] != "required"}
    demanded = {fact for fact in new - old if fact[-1] == "required" and fact[:-2] in had}
    return sorted(
        [f"gone: {' > '.join(fact)}" for fact in gone if fact[:-1] not in gone]
        + [f"new: {' > '.join(fact)}" for fact in demanded]
    )


def prefixes(facts):
    return {fact[: end + 1] for fact in facts for end in range(len(fact))}


@pytest.fixture(scope="module")
def surfaces(release, today, tmp_path_factory):
    folders = [tmp_path_factory.mktemp(name) for name in ("release", "today")]
    with ThreadPoolExecutor() as threads:
        return list(threads.map(surface_of, (release, today), folders))


@pytest.mark.parametrize("area", AREAS)
def test_the_released_surface_is_still_there(surfaces, area):
    old, new = ({fact for fact in facts if fact[0] == area} for facts in surfaces)

    assert len(old) > 20
    found = breaks(old, new)
    assert not found, "\n".join(found)


def test_planted_breaks_are_caught(surfaces, release, tmp_path):
    """They go into a copy of the release, whose source never changes."""
    shutil.copytree(release / "tidelane", tmp_path / "planted/tidelane")
    sources = {file: file.read_text() for file in tmp_path.glob("planted/**/*.py")}
    for before, after in {
        '"--exit-code"': '"--status"',
        '"/{node}/undrain"': '"/{node}/uncordon"',
        "def undrain(self, node: str)": "def undrain(self, node: str, reason: str)",
        "moves_per_hour": "moves_an_hour",
        '"tidelane-work"': '"work"',
        "pause_latency_ms": "pause_ms",
        '"stuck paused"': '"stuck-paused"',
        '"commit_failing"': '"commits_failing"',
        '"TIDELANE_NODES"': '"TIDELANE_HOSTS"',
    }.items():
        for file in [file for file in sources if before in sources[file]]:
            sources[file] = sources[file].replace(before, after)
            file.write_text(sources[file])

    assert set(breaks(surfaces[0], surface_of(tmp_path / "planted", tmp_path))) >= {
        "gone: commands > diff > --exit-code",
        "gone: routes > POST /api/v1/nodes/{}/undrain",
        "new: python > tidelane > Client > undrain > reason > required",
        "gone: specs > queue > moves_per_hour",
        'gone: specs > pool > namespace > default > "tidelane-work"',
        "gone: json > ps -a --json > * > pause_latency_ms",
        "gone: values > stage > stuck paused",
        "gone: metrics > tidelane_commit_failing",
        "gone: variables > gang > TIDELANE_NODES",
    }
