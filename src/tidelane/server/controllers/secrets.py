"""Giving work its secrets, and keeping them out of its log."""

from tidelane.server.context import Context
from tidelane.server.launch.secrets import Vault


def begin(context: Context) -> None:
    vault = context.part(Vault)
    context.agents.launch_hooks.append(vault.fill)
    context.logs.censor = vault.censor
