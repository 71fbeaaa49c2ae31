"""The core under test, with each step committed to a database."""

from harness.core import Cluster
from tidelane.store.database import open_database
from tidelane.store.journal import Journal


class Journaled(Cluster):
    def __init__(self, url, *nodes):
        self.journal = Journal(open_database(url))
        super().__init__(*nodes)

    def step(self, *sent):
        decision = super().step(*sent)
        self.journal.commit(self.now, decision)
        return decision


def by_id(records):
    return {record.id: record for record in records}
