"""The fields of a `slurm` pool."""

from tidelane.model.specs.fields import Section, Text, Texts


class SlurmFields(Section):
    partition: Text | None = None
    """slurm: the partition that pilots are submitted to. The default is the cluster's."""
    account: Text | None = None
    qos: Text | None = None
    sbatch_options: Texts = ()
    """slurm: more options for each pilot, such as `--constraint=ib`."""
    ssh: Texts = ()
    """slurm: `user@login-node`, or a list of arguments for ssh. Without it, the server's host."""
    setup: Text | None = None
    """slurm: shell lines that run in the pilot before the agent starts."""
    python: Text | None = None
    """slurm: a Python on the nodes that has Tidelane. The default is the server's, or `python3`."""
    topology: Text | None = None
    """slurm: a topology.conf on the server. The default is what the controller shows."""
