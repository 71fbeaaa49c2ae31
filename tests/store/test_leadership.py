import pytest
from sqlalchemy import func, select

from tidelane.model.changes import Change, Decision
from tidelane.model.records import AdmissionHold
from tidelane.store.database import connect
from tidelane.store.journal import Journal
from tidelane.store.leadership import Deposed, Term, read_seat, take_seat
from tidelane.store.schema import metadata


def lead(url, name):
    database = connect(url)
    return Term(database, take_seat(database, read_seat(database), name, f"http://{name}"))


def put(id_):
    return Decision([Change(None, AdmissionHold(id_, "a reason", "starting"))])


def test_a_stale_leader_cannot_commit(database, url):
    journal = Journal(lead(url, "old").database)
    journal.commit(1, put("before"))

    lead(url, "new")

    with pytest.raises(Deposed):
        journal.commit(2, put("after"))
    with pytest.raises(Deposed):
        journal.snapshot([])
    assert [record.id for record in Journal(database).load()] == ["before"]


def test_a_stale_leader_can_write_to_no_table_at_all_but_may_still_read(database, url):
    old = lead(url, "old")
    lead(url, "new")

    for table in metadata.sorted_tables:
        with pytest.raises(Deposed), old.database.begin() as connection:
            connection.execute(table.delete())
        with old.database.connect() as connection:
            assert connection.scalar(select(func.count()).select_from(table)) >= 0


def test_of_two_standbys_that_saw_the_same_silence_one_wins(database):
    seen = read_seat(database)

    assert take_seat(database, seen, "first", "http://first") == seen.epoch + 1
    assert take_seat(database, seen, "second", "http://second") is None


def test_a_leader_that_beats_in_time_keeps_its_seat(database, url):
    term = lead(url, "leader")
    seen = read_seat(database)

    term.beat()

    assert take_seat(database, seen, "standby", "http://standby") is None
    term.confirm()
