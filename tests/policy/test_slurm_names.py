import pytest

from tidelane.model.errors import Refused
from tidelane.model.specs.parsing import parse_spec
from tidelane.policy.slurm_names import QueueMap, SlurmRequest


def queues(**lists):
    specs = ({"type": "queue", "name": name, "slurm": slurm} for name, slurm in lists.items())
    return QueueMap(map(parse_spec, specs))


SITE = queues(
    default={"partitions": ["train", "gpu"]},
    vision={"accounts": ["cv"]},
    scavenger={"accounts": ["cv"], "qos": ["low"]},
    debugging={"partitions": ["debug"], "qos": ["short"]},
    patient={"partitions": ["train"], "qos": ["long"]},
    research=None,
)


@pytest.mark.parametrize(
    ("asked", "queue"),
    [
        ({"partition": "gpu"}, "default"),
        ({"partition": "train", "account": "cv"}, "vision"),
        ({"partition": "train", "account": "cv", "qos": "low"}, "scavenger"),
        ({"qos": "long"}, "patient"),
        ({"partition": "research"}, "research"),
        ({"partition": "research", "account": "default"}, "research"),
        ({"partition": "train", "account": "research"}, "research"),
        ({"partition": "scavenger", "account": "cv"}, "scavenger"),
        ({"partition": "debug,research"}, "research"),
    ],
)
def test_a_job_goes_to_the_queue_that_matches_most_closely(asked, queue):
    assert SITE.checked_queue_for(SlurmRequest(**asked), []) == queue


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        ({"partition": "trian"}, 'Did you mean "train"'),
        ({"partition": "train", "account": "other"}, 'no account "other"'),
        ({"partition": "debug"}, "no queue takes --partition=debug"),
    ],
)
def test_a_name_that_leads_nowhere_is_refused_once_its_kind_is_mapped(asked, said):
    with pytest.raises(Refused, match=said):
        SITE.checked_queue_for(SlurmRequest(**asked), [])


def test_without_a_map_a_sites_names_are_ignored_with_a_warning():
    warnings = []

    assert queues().checked_queue_for(SlurmRequest("lab", "low", "gpu"), warnings) is None
    assert len(warnings) == 3


def test_a_job_that_was_moved_shows_its_new_queues_partition():
    job = {"type": "job", "name": "a", "slurm": {"partition": "gpu"}}

    assert SITE.shown_for(parse_spec(job)).partition == "gpu"
    assert SITE.shown_for(parse_spec(job | {"queue": "research"})).partition == "research"
