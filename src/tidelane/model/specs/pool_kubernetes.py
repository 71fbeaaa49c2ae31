"""The fields of a `kubernetes` pool."""

from tidelane.model.specs.fields import Section, Text


class KubernetesFields(Section):
    kubeconfig: Text | None = None
    """kubernetes: a file on the server. Without one, the cluster that the server runs in."""
