"""Variables for the frameworks that would take most of a card as they start."""

import os

from tidelane.agent.plugin.guest import Grant
from tidelane.model.protocol import Launch

JAX_DEFAULT_FRACTION = 0.75
_JAX_FRACTIONS = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
"""Two names for one setting. JAX refuses to start if both are set."""


def framework_env(launch: Launch, grant: Grant) -> dict[str, str]:
    """What the spec or the node has set is left alone."""
    in_image = bool(launch.spec.image)
    given = launch.env if in_image else {**os.environ, **launch.env}
    # TensorFlow has no variable for a limit, so it is told to take only what it uses.
    env = {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    fraction = grant.budget_mib / grant.card_mib
    if fraction < JAX_DEFAULT_FRACTION and given.keys().isdisjoint(_JAX_FRACTIONS):
        if in_image:  # It may set either name.
            env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        else:
            env[_JAX_FRACTIONS[0]] = f"{fraction:.4f}"
    if launch.is_service:
        # Or each probe generates a token, on a GPU that a job is using.
        env["SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"] = "false"
    return {name: value for name, value in env.items() if name not in given}
