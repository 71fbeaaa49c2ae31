"""Machines that pools lend."""

from tidelane.model.records import Record


class Machine(Record, frozen=True):
    """A node that a pool was asked for, from the intent to the confirmed return."""

    pool: str
