"""Other users of a machine read nothing of Tidelane's, however open its state folder is."""

import os
import stat

import pytest


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def open_to_others(folder):
    for path in folder.iterdir():
        if stat.S_IMODE(path.lstat().st_mode) & 0o077:
            yield from open_to_others(path) if path.is_dir() else [path]


def test_nothing_in_a_folder_that_existed_is_open_to_others(live):
    live.home.mkdir(mode=0o755)
    (shared := live.folder / "shared-logs").mkdir(mode=0o755)
    live.env["TIDELANE_LOGS"] = str(shared)

    live.up(gateway=False).sleeper("train")

    assert list(shared.iterdir())
    assert [*open_to_others(live.home), *open_to_others(shared)] == []
    assert stat.S_IMODE(live.home.stat().st_mode) == 0o755


def test_what_an_earlier_release_left_open_is_closed(live):
    live.up(gateway=False).sleeper("train")
    live.kill("server")
    live.kill("a")
    for path in [*live.home.glob("tidelane.db*"), *live.home.glob("logs/*/*")]:
        path.chmod(0o644)
    for name in ("", "logs", "logs/*", "agents", "agents/a"):
        for folder in live.home.glob(name) if name else [live.home]:
            folder.chmod(0o755)

    live.start("server")
    live.start("a")

    assert list(open_to_others(live.home)) == []
