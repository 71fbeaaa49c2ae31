"""Nodes borrowed from Kubernetes, and work that runs on them as pods."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tidelane.model.specs.pool_kubernetes import KubernetesPoolSpec
    from tidelane.pools.provider import Provider, ProviderContext


def open_pool(spec: "KubernetesPoolSpec", context: "ProviderContext") -> "Provider":
    # Imported late, since the webhook and the agent need none of the server's side.
    from tidelane.pools.kubernetes.controller.provider import KubernetesPool

    return KubernetesPool(spec, context)
