"""`sinfo`."""

from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from tidelane.batch.flags import flags
from tidelane.model.errors import Refused
from tidelane.server.slurm.columns import Field, Layout, sort_rows
from tidelane.server.slurm.invocation import Invocation, Options
from tidelane.server.slurm.node import NODE_STATES, SlurmNode, nodes_of
from tidelane.server.slurm.notation import NULL, hostlist, parse_hosts

_OPTIONS = flags("""
    all,a clusters,M= dead,d exact,e format,o= Format,O= list-reasons,R local long,l Node,N
    nodes,n= noheader,h partition,p= responding,r sort,S= states,t= summarize,s
""")
_STATE_FILTERS = {
    **{name: {state} for state, short in NODE_STATES.items() for name in (state, short)},
    "drain": {"draining", "drained"},
    "down": {"down*"},
    "no_respond": {"down*"},
    "alloc": {"allocated", "mixed"},
    "allocated": {"allocated", "mixed"},
}


class Group(NamedTuple):
    """The nodes of one line."""

    partition: str
    is_default: bool
    nodes: list[SlurmNode]


def _node_counts(group: Group) -> str:
    busy = sum(node.use != "idle" and node.state != "down*" for node in group.nodes)
    idle, total = sum(node.state == "idle" for node in group.nodes), len(group.nodes)
    return f"{busy}/{idle}/{total - busy - idle}/{total}"


def _cpu_counts(group: Group) -> str:
    booked, total = (sum(getattr(n, of) for n in group.nodes) for of in ("cpus_booked", "cpus"))
    idle = sum(node.cpus - node.cpus_booked for node in group.nodes if node.is_open)
    return f"{booked}/{idle}/{total - booked - idle}/{total}"


def _own(letter: str, name: str, heading: str, of: Callable[[SlurmNode], object]) -> Field[Group]:
    return Field(letter, name, heading, lambda group: of(group.nodes[0]) if group.nodes else "n/a")


def _fixed(letter: str, name: str, heading: str, text: str) -> Field[Group]:
    return Field(letter, name, heading, lambda _: text)


_OF_NODES = (
    _own("t", "StateCompact", "STATE", lambda node: NODE_STATES[node.state]),
    _own("T", "StateLong", "STATE", lambda node: node.state),
    _own("n", "NodeHost", "HOSTNAMES", lambda node: node.name),
    _own("o", "NodeAddr", "NODE_ADDR", lambda node: node.address),
    _own("c", "CPUs", "CPUS", lambda node: node.cpus),
    _own("z", "SocketCoreThread", "S:C:T", lambda node: f"{node.cpus}:1:1"),
    _own("m", "Memory", "MEMORY", lambda node: node.memory_mib),
    _own("", "AllocMem", "ALLOCMEM", lambda node: node.memory_booked_mib),
    _own("G", "Gres", "GRES", lambda node: node.gres),
    _own("", "GresUsed", "GRES_USED", lambda node: node.gres_used),
    _own("E", "Reason", "REASON", lambda node: node.reason or "none"),
)
"""Nodes share a line only if they agree in each of these that it shows."""
_OF_PARTITIONS: tuple[Field[Group], ...] = (
    Field("P", "Partition", "PARTITION", lambda group: group.partition + "*" * group.is_default),
    Field("R", "PartitionName", "PARTITION", lambda group: group.partition),
)
FIELDS: tuple[Field[Group], ...] = (
    *_OF_NODES,
    *_OF_PARTITIONS,
    Field("N", "NodeList", "NODELIST", lambda group: hostlist(node.name for node in group.nodes)),
    Field("D", "Nodes", "NODES", lambda group: len(group.nodes)),
    Field("F", "NodeAIOT", "NODES(A/I/O/T)", _node_counts),
    Field("A", "NodeAI", "NODES(A/I)", lambda group: _node_counts(group).rsplit("/", 2)[0]),
    Field("C", "CPUsState", "CPUS(A/I/O/T)", _cpu_counts),
    _fixed("a", "Available", "AVAIL", "up"),
    _fixed("l", "Time", "TIMELIMIT", "infinite"),
    _fixed("L", "DefaultTime", "DEFAULTTIME", "n/a"),
    _fixed("s", "Size", "JOB_SIZE", "1-infinite"),
    _fixed("r", "Root", "ROOT", "no"),
    _fixed("h", "OverSubscribe", "OVERSUBSCRIBE", "NO"),
    _fixed("g", "Groups", "GROUPS", "all"),
    _fixed("d", "Disk", "TMP_DISK", "0"),
    _fixed("w", "Weight", "WEIGHT", "1"),
    _fixed("f", "Features", "AVAIL_FEATURES", NULL),
    _fixed("u", "User", "USER", "Unknown"),
    _fixed("H", "TimeStamp", "TIMESTAMP", "Unknown"),
)


async def sinfo(call: Invocation) -> None:
    options, operands = call.options(_OPTIONS)
    if operands:
        raise Refused(f"Unrecognized option: {operands[0][:40]}")
    every, asked = call.queues.partitions(), options.listed("partition")
    partitions = [name for name in every if name in asked or not asked]
    nodes = _chosen_nodes(call, options)
    usual = _usual_format(options, partitions, nodes, call.env.get("SINFO_FORMAT"))
    layout = Layout(FIELDS, options.get("format", usual), options.get("Format"))

    telling = [field for field in layout.fields if field in _OF_NODES]
    alike: dict[object, list[SlurmNode]] = {}
    for node in nodes:
        shown = tuple(field.value(Group("", False, [node])) for field in telling)
        alike.setdefault(node.name if "Node" in options else shown, []).append(node)
    if "Node" in options:
        pairs = [(name, some) for some in alike.values() for name in partitions]
    else:
        apart = any(field in _OF_PARTITIONS for field in layout.fields)
        ordered = sorted(alike.values(), key=lambda some: list(NODE_STATES).index(some[0].state))
        if apart and not call.server.state.nodes:  # Its pools may all be at zero.
            ordered = [[]]
        pairs = [(name, some) for name in partitions[: None if apart else 1] for some in ordered]
    groups = [Group(name, name == every[0], some) for name, some in pairs]
    if order := options.get("sort"):
        sort_rows(groups, FIELDS, order)

    if "noheader" not in options:
        if "long" in options:
            call.output.append(datetime.now(call.zone).ctime())
        call.output.append(layout.heading())
    await call.print_each(layout.lines, groups)


def _chosen_nodes(call: Invocation, options: Options) -> list[SlurmNode]:
    names = parse_hosts(options["nodes"]) if "nodes" in options else None
    asked = [name.lower() for name in options.listed("states")]
    if unknown := [name for name in asked if name not in _STATE_FILTERS]:
        raise Refused(f"--states: {unknown[0][:40]} is not supported. Try idle, mix or down.")
    states = {state for name in asked for state in _STATE_FILTERS[name]} or set(NODE_STATES)
    if "list-reasons" in options:
        states &= {"draining", "drained", "down*"}
    if "dead" in options:
        states &= {"down*"}
    if "responding" in options:
        states -= {"down*"}
    return [node for node in nodes_of(call.server.state, names) if node.state in states]


def _usual_format(
    options: Options, partitions: list[str], nodes: list[SlurmNode], preferred: str | None
) -> str:
    partition = f"{max([9, *(len(name) + 1 for name in partitions)])}P"
    node = f"{max([9, *(len(node.name) for node in nodes)])}N"
    if "list-reasons" in options:
        return "%20E %9u %19H %N"
    if "summarize" in options:
        return f"%{partition} %.5a %.10l %.16F %N"
    if "Node" in options and "long" in options:
        return f"%{node} %.6D %.{partition} %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E"
    if "Node" in options:
        return f"%{node} %.6D %.{partition} %6t"
    if "long" in options:
        return f"%{partition} %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N"
    return preferred or f"%{partition} %.5a %.10l %.6D %.6t %N"
