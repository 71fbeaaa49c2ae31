"""Giving the jobs of Slurm scripts their runner."""

from tidelane.server.context import Context
from tidelane.server.launch.slurm_script import batch_launch
from tidelane.store.batch_keys import batch_secret


def begin(context: Context) -> None:
    secret = batch_secret(context.database)
    context.agents.launch_hooks.append(
        lambda allocation, launch: batch_launch(context.state, secret, allocation, launch)
    )
