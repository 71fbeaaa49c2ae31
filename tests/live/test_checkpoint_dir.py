from pathlib import Path

import pytest

from harness.live import Live, until

SAYS_WHERE = 'echo "$TIDELANE_CHECKPOINT_DIR"'


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    with Live(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.env["TIDELANE_CHECKPOINT_ROOT"] = str(cluster.folder / "checkpoints")
        yield cluster.up(gateway=False)


def finish(box, run, **fields):
    job = box.submit("job", run, **fields).id
    box.reaches(job, "succeeded")
    return box.log(job).split()


def test_a_job_finds_what_it_left_before_its_restart(box):
    run = 'cd "$TIDELANE_CHECKPOINT_DIR"; echo $TIDELANE_RESTART_COUNT >> starts; cat starts'
    assert finish(box, f"{run}; [ $TIDELANE_RESTART_COUNT = 1 ]", retries=1) == ["0", "0", "1"]


def test_success_removes_the_automatic_checkpoints_and_nothing_else(box):
    run = f'{SAYS_WHERE}; cd "$TIDELANE_CHECKPOINT_DIR"; mkdir auto-resume; touch auto-resume/a own'
    [folder] = finish(box, run)
    assert [path.name for path in Path(folder).iterdir()] == ["own"]


def test_the_workdir_stays_empty_and_an_unused_folder_goes(box, tmp_path):
    [folder] = finish(box, f"{SAYS_WHERE}; ls -A", workdir=str(tmp_path))
    assert not Path(folder).exists()


def test_it_is_in_the_owners_home_unless_the_site_names_a_place(live, tmp_path):
    (home := tmp_path / "owner").mkdir()
    live.env |= {"HOME": str(home), "TIDELANE_CHECKPOINT_ROOT": ""}
    [folder] = finish(live.up(gateway=False), SAYS_WHERE, workdir=str(tmp_path))
    assert Path(folder).parent == home / ".local/state/tidelane-checkpoints"


def test_each_member_of_an_array_has_its_own(box):
    box.submit("sweep", 'touch "$TIDELANE_CHECKPOINT_DIR/member"', array=2)
    until(lambda: not box.client.workloads())
    assert len(list(Path(box.env["TIDELANE_CHECKPOINT_ROOT"]).glob("*/member"))) == 2


def test_a_folder_that_the_user_names_is_made_and_kept(box, tmp_path):
    chosen = str(tmp_path / "runs" / "first")
    assert finish(box, SAYS_WHERE, env={"TIDELANE_CHECKPOINT_DIR": chosen}) == [chosen]
    assert Path(chosen).is_dir()
