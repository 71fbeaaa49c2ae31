"""The fields of a `slurm` pool."""

from tidelane.model.specs.fields import Section, Text


class SlurmFields(Section):
    partition: Text | None = None
    """slurm: the partition that pilots are submitted to."""
