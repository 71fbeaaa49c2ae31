from pathlib import Path

from harness.live import until

SAYS_WHERE = 'echo "$TIDELANE_CHECKPOINT_DIR"'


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


def test_an_unused_folder_leaves_nothing_in_the_workdir(box, tmp_path):
    [folder] = finish(box, SAYS_WHERE, workdir=str(tmp_path))
    assert Path(folder).is_relative_to(tmp_path)
    assert not list(tmp_path.iterdir())


def test_each_member_of_an_array_has_its_own(box, tmp_path):
    box.submit("sweep", 'touch "$TIDELANE_CHECKPOINT_DIR/own"', array=2, workdir=str(tmp_path))
    until(lambda: not box.client.workloads())
    assert len(list(tmp_path.glob(".tidelane/checkpoints/*/own"))) == 2


def test_a_folder_that_the_user_names_is_made_and_kept(box, tmp_path):
    chosen = str(tmp_path / "runs" / "first")
    assert finish(box, SAYS_WHERE, env={"TIDELANE_CHECKPOINT_DIR": chosen}) == [chosen]
    assert Path(chosen).is_dir()
