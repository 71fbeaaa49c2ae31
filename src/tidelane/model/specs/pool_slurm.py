"""A pool of nodes that are borrowed from Slurm."""

from typing import Literal

from tidelane.model.amounts import Span
from tidelane.model.specs.fields import Nanoseconds, Range, Text, Texts
from tidelane.model.specs.pool import PoolSpec
from tidelane.model.units import DAY, MINUTE


class SlurmPoolSpec(PoolSpec):
    ANCHORS = ("ssh",)

    provider: Literal["slurm"]
    nodes: Range = Span(0, 1)
    lead_time: Nanoseconds = MINUTE
    start_timeout: Nanoseconds = DAY
    partition: Text | None = None
    """The partition that pilots are submitted to. The default is the cluster's."""
    account: Text | None = None
    qos: Text | None = None
    sbatch_options: Texts = ()
    """More options for each pilot, such as `--constraint=ib`."""
    ssh: Texts = ()
    """`user@login-node`, or a list of arguments for ssh. Without it, the server's host."""
    setup: Text | None = None
    """Shell lines that run in the pilot before the agent starts."""
    python: Text | None = None
    """A Python on the nodes that has Tidelane. The default is the server's, or `python3`."""
    topology: Text | None = None
    """A topology.conf on the server. The default is what the controller shows."""
