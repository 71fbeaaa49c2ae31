"""The hard rules of a pod's manifest, judged as kube-scheduler's filters judge them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tidelane.pools.kubernetes.client.objects import Json, Node, Pod

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class Placed(NamedTuple):
    pod: Pod
    node: Node


class Rule(NamedTuple):
    name: str
    allows: Callable[[Node], bool]


def terms_of(pod: Pod, kind: str) -> list[Json]:
    """`podAffinity` or `podAntiAffinity`."""
    return list(pod.spec.affinity.get(kind, {}).get(REQUIRED, ()))


def spreads_of(pod: Pod) -> list[Json]:
    constraints = pod.spec.topology_spread_constraints
    return [each for each in constraints if each["whenUnsatisfiable"] == "DoNotSchedule"]


def depends_on_others(pod: Pod) -> bool:
    return bool(terms_of(pod, "podAffinity") or terms_of(pod, "podAntiAffinity") or spreads_of(pod))


def selects_node(pod: Pod, node: Node) -> bool:
    required = pod.spec.affinity.get("nodeAffinity", {}).get(REQUIRED)
    labelled = pod.spec.node_selector.items() <= node.metadata.labels.items()
    return labelled and (not required or matches_node(required, node))


def matches_node(selector: Json, node: Node) -> bool:
    return any(
        _all_hold(term.get("matchExpressions", ()), node.metadata.labels)
        and _all_hold(term.get("matchFields", ()), {"metadata.name": node.name})
        for term in selector["nodeSelectorTerms"]
    )


def rules_among(
    pod: Pod, gang: Sequence[Pod], others: Sequence[Placed], nodes: Iterable[Node]
) -> Iterator[Rule]:
    """Its own rules about other pods. Only `nodes` make up the domains to spread over."""
    for term in terms_of(pod, "podAntiAffinity"):
        yield _beside("pod anti-affinity", term, _matching(term, pod, others), wanted=False)
    for term in terms_of(pod, "podAffinity"):
        # The first of a group that wants to be together may go anywhere.
        peers = _matching(term, pod, others)
        if peers or not any(_term_selects(term, pod, member) for member in gang):
            yield _beside("pod affinity", term, peers, wanted=True)
    for constraint in spreads_of(pod):
        yield _spread(constraint, pod, others, nodes)


def rules_against(pod: Pod, others: Iterable[Placed]) -> Iterator[Rule]:
    for other in others:
        for term in terms_of(other.pod, "podAntiAffinity"):
            if _term_selects(term, other.pod, pod):
                yield _beside("another pod's anti-affinity", term, [other], wanted=False)


def _beside(name: str, term: Json, peers: Sequence[Placed], wanted: bool) -> Rule:
    key = term["topologyKey"]
    domains = {peer.node.metadata.labels.get(key) for peer in peers} - {None}
    return Rule(name, lambda node: (node.metadata.labels.get(key) in domains) == wanted)


def _spread(constraint: Json, pod: Pod, others: Sequence[Placed], nodes: Iterable[Node]) -> Rule:
    key, own = constraint["topologyKey"], pod.metadata.labels
    honours = constraint.get("nodeAffinityPolicy", "Honor") == "Honor"

    def counts_for(node: Node) -> bool:
        return key in node.metadata.labels and (not honours or selects_node(pod, node))

    alike = {k: own[k] for k in constraint.get("matchLabelKeys", ()) if k in own}.items()
    counts = Counter(
        node.metadata.labels[key]
        for peer, node in _matching(constraint, pod, others)
        if counts_for(node) and not peer.terminating and alike <= peer.metadata.labels.items()
    )
    domains = {node.metadata.labels[key] for node in nodes if counts_for(node)}
    enough = len(domains) >= constraint.get("minDomains", 1)
    fewest = min(counts[domain] for domain in domains) if enough else 0
    most = fewest + constraint["maxSkew"] - _term_selects(constraint, pod, pod)
    return Rule(
        "topology spread",
        lambda node: key in node.metadata.labels and counts[node.metadata.labels[key]] <= most,
    )


def _matching(term: Json, owner: Pod, others: Sequence[Placed]) -> list[Placed]:
    return [other for other in others if _term_selects(term, owner, other.pod)]


def _term_selects(term: Json, owner: Pod, pod: Pod) -> bool:
    """Of a namespace's labels only its name is known here. kube-scheduler checks the rest."""
    namespace, by_label = pod.metadata.namespace, term.get("namespaceSelector")
    listed = term.get("namespaces") or ([owner.metadata.namespace] if by_label is None else [])
    in_scope = namespace in listed or _selects(by_label, {"kubernetes.io/metadata.name": namespace})
    return in_scope and _selects(term.get("labelSelector"), pod.metadata.labels)


def _selects(selector: Json | None, labels: Mapping[str, str]) -> bool:
    return (
        selector is not None
        and selector.get("matchLabels", {}).items() <= labels.items()
        and _all_hold(selector.get("matchExpressions", ()), labels)
    )


def _all_hold(expressions: Iterable[Json], labels: Mapping[str, str]) -> bool:
    return all(
        _holds(e["operator"], labels.get(e["key"]), e.get("values", ())) for e in expressions
    )


def _holds(operator: str, value: str | None, values: Sequence[str]) -> bool:
    if operator in ("Gt", "Lt"):
        try:
            difference = int(value or "") - int(values[0])
        except ValueError:
            return False
        return difference > 0 if operator == "Gt" else difference < 0
    present = value in values if operator in ("In", "NotIn") else value is not None
    return present == (operator in ("In", "Exists"))
