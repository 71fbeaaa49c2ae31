"""Health checks and scrapes. They reach a replica that is awake, and never wake or start one."""

from urllib.parse import parse_qs, quote

from tidelane.gateway.replies import Refusal
from tidelane.model.protocol import Endpoint, Route

TARGETS_PATH = "/-/replicas"
_USUAL_PATHS = frozenset({"/health", "/healthz", "/livez", "/readyz", "/metrics", "/metrics/"})


def is_probe(route: Route, path: str) -> bool:
    """A service that is probed at `/` has its real traffic there too."""
    return path in _USUAL_PATHS or path == route.health != "/"


def endpoint_for(route: Route, query: str) -> Endpoint:
    wanted = parse_qs(query).get("replica", [None])[0]
    for endpoint in route.endpoints:
        if wanted in (None, endpoint.allocation):
            return endpoint
    if wanted:
        message = f"this replica is not awake. {route.prefix}{TARGETS_PATH} lists those that are."
        raise Refusal(404, "not_found", message)
    message = "no replica is awake. A health check or a scrape wakes none, but a request does."
    raise Refusal(503, "no_replica", message, {"Retry-After": "1"})


def targets(route: Route, host: str) -> list[dict[str, object]]:
    """The replicas, in the form of Prometheus's HTTP service discovery."""
    return [
        {
            "targets": [host.encode(errors="replace").decode()],
            "labels": {
                "__metrics_path__": f"{quote(route.prefix)}/metrics",
                "__param_replica": endpoint.allocation,
                "instance": endpoint.allocation,
                "service": route.prefix[1:],
            },
        }
        for endpoint in route.endpoints
    ]
