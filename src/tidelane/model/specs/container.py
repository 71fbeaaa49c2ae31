"""The fields of a workload that runs in a container."""

from tidelane.model.specs.fields import Section, Text


class ContainerFields(Section):
    image: Text | None = None
    """The container image to run in."""
