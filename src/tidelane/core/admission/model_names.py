"""A model name at the gateway's `/v1` belongs to one service, so nobody can take its traffic."""

from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.errors import Problem, Refused
from tidelane.model.events import Apply
from tidelane.model.specs.workloads import ServiceSpec


def check_model_names(state: ClusterState, event: Apply) -> None:
    """Call it after all of the specs are applied, so that one file can move a name."""
    claims = [
        (document, submission.spec, name)
        for document, submission in enumerate(event.submissions)
        if isinstance(submission.spec, ServiceSpec)
        for name in submission.spec.served_models()
    ]
    if not claims:
        return
    holders: dict[str, set[str]] = {}
    for service in (state.workloads[id_] for id_ in state.services):
        for name in service.service.served_models() if service.outcome is None else ():
            holders.setdefault(name, set()).add(f"{service.owner}/{service.name}")
    problems = [
        Problem(
            f'the service {min(others)} already answers as "{name}". Choose another name.',
            "models" if name in spec.models else "model_aliases",
            document=document,
        )
        for document, spec, name in claims
        if (others := holders.get(name, set()) - {f"{event.owner}/{spec.name}"})
    ]
    if problems:
        raise Refused(*problems)
