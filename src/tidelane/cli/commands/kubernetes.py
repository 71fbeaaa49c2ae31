"""The programs that the Helm chart runs."""

from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from tidelane.cli.commands.daemons import Advertise, Cert, Emulate, Key, Listen, Port
from tidelane.host.listening import LOOPBACK, Listening

if TYPE_CHECKING:
    from tidelane.pools.kubernetes.client.api import Api

T = TypeVar("T")

commands = typer.Typer()
kubernetes = typer.Typer(help="The programs that the Helm chart runs.", no_args_is_help=True)
commands.add_typer(kubernetes, name="kubernetes", rich_help_panel="Run a cluster")

Pool = Annotated[str, typer.Option(help="The pool's name.")]
Namespace = Annotated[str, typer.Option(help="Where holders and the pods of specs are.")]
Node = Annotated[str, typer.Option(help="The node's name in Kubernetes.")]
NodePrefix = Annotated[str, typer.Option(help="The pool's node_prefix.")]
ByKubelet = Annotated[
    bool, typer.Option("--by-kubelet", help="Pods get their GPUs from Tidelane's device plug-in.")
]
WORK_NAMESPACE = "tidelane-work"


@kubernetes.command()
def join(
    url: Annotated[str, typer.Option(help="The server's URL.")],
    pool: Pool,
    token_file: Annotated[
        Path, typer.Option(help='A service account\'s token for the audience "tidelane".')
    ] = Path("/var/run/secrets/tidelane/token"),
) -> None:
    """Trade this pod's identity for the token of an agent or a gateway, and save it."""
    from tidelane.host.daemon import run_daemon
    from tidelane.pools.kubernetes import token_exchange

    run_daemon(token_exchange.join(url.rstrip("/"), pool, token_file))


@kubernetes.command()
def agent(
    node: Node,
    pool: Pool,
    namespace: Namespace = WORK_NAMESPACE,
    node_prefix: NodePrefix = "",
    emulate_gpus: Emulate = None,
    no_gpus: Annotated[
        bool, typer.Option("--no-gpus", help="The node's GPUs are all for virtual machines.")
    ] = False,
    cgroups: Annotated[Path, typer.Option(help="The node's cgroups.")] = Path("/sys/fs/cgroup"),
    pod_logs: Annotated[Path, typer.Option(help="The kubelet's logs.")] = Path("/var/log/pods"),
    port: Port = 0,
    listen: Listen = LOOPBACK,
    advertise_url: Advertise = None,
    by_kubelet: ByKubelet = False,
    tls: Annotated[
        bool, typer.Option("--tls", help="Speak HTTPS, with a certificate that callers pin.")
    ] = False,
) -> None:
    """Watch, pause and offload the pods that Tidelane places on this node."""
    from tidelane.agent.main import AgentOptions
    from tidelane.host.daemon import run_daemon
    from tidelane.host.home import home
    from tidelane.pools.kubernetes.node.daemonset import serve_pods, with_own_certificate
    from tidelane.pools.kubernetes.node.gpu_owners import with_owners
    from tidelane.pools.kubernetes.node.runtime import NodeConfig

    listening = Listening(port, listen, advertise_url)
    listening = with_own_certificate(listening) if tls else listening
    amend = partial(with_owners, holders_namespace=namespace) if by_kubelet else None
    name = node_prefix + node
    options = AgentOptions(name, listening, emulate_gpus, no_gpus, pool=pool, amend_hardware=amend)
    config = NodeConfig(node, pool, namespace, cgroups, pod_logs, home() / "controls")
    run_daemon(serve_pods(options, config))


@kubernetes.command()
def device_plugin(
    node: Node,
    pool: Pool,
    namespace: Namespace = WORK_NAMESPACE,
    agent_namespace: Annotated[str, typer.Option(help="Where the agent's pod is.")] = "tidelane",
    kubelet_root: Annotated[Path, typer.Option(help="The kubelet's folder.")] = Path(
        "/var/lib/kubelet"
    ),
) -> None:
    """Have the kubelet give each pod the GPUs that Tidelane chose for it."""
    from tidelane.host.daemon import run_daemon
    from tidelane.pools.kubernetes.node.device_plugin import PluginConfig, serve

    run_daemon(serve(PluginConfig(node, pool, namespace, agent_namespace, kubelet_root)))


@kubernetes.command()
def guard() -> None:
    """Let paused pods go on if this node's agent dies."""
    from tidelane.pools.kubernetes.node import daemonset

    daemonset.guard()


@kubernetes.command()
def webhook(
    tls_cert: Cert = None,
    tls_key: Key = None,
    runtime_class: Annotated[str, typer.Option(help="For pods with GPUs that name none.")] = "",
    agent_home: Annotated[Path, typer.Option(help="The agents' state folder.")] = Path(
        "/var/lib/tidelane"
    ),
    port: Port = 8443,
    listen: Listen = LOOPBACK,
    by_kubelet: ByKubelet = False,
) -> None:
    """Put pods that name a queue behind Tidelane's scheduling gate."""
    from tidelane.host.daemon import run_daemon
    from tidelane.pools.kubernetes.admission.mutation import Admission
    from tidelane.pools.kubernetes.admission.webhook import serve

    admission = Admission(runtime_class, str(agent_home / "controls"), by_kubelet)
    run_daemon(serve(Listening(port, listen, None, tls_cert, tls_key), admission))


@kubernetes.command()
def release(
    pool: Pool,
    namespace: Namespace = WORK_NAMESPACE,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for pods to end.")] = 280,
) -> None:
    """Delete every pod that a pool placed or gated, and its holders. Stop its server first."""
    from tidelane.model.units import counted
    from tidelane.pools.kubernetes.controller import uninstall

    deleted = _with_api(lambda api: uninstall.release(api, pool, namespace, timeout))
    print(f"Deleted {counted(deleted, 'pod')}")


@kubernetes.command()
def ungate(pool: Pool, namespace: Namespace = WORK_NAMESPACE, node_prefix: NodePrefix = "") -> None:
    """While every server is down, start waiting inference pods on the GPUs of those they replace.

    It deletes nothing.
    """
    from tidelane.pools.kubernetes.controller import seats

    outcomes = _with_api(lambda api: seats.ungate(api, pool, namespace, node_prefix))
    for pod, node, obstacle in outcomes:
        what = f"still waits: {obstacle}" if obstacle else f"starts on {node}"
        print(f"{pod.metadata.namespace}/{pod.name} {what}")
    if not outcomes:
        print("No inference pod waits")
    if any(each.obstacle for each in outcomes):
        raise typer.Exit(1)


@kubernetes.command()
def certificates(
    release: Annotated[str, typer.Option(help="The Helm release's name.")],
    namespace: Annotated[str, typer.Option(help="Its namespace.")],
    server_host: Annotated[list[str] | None, typer.Option(help="A name of the server.")] = None,
    gateway_host: Annotated[list[str] | None, typer.Option(help="A name of the gateway.")] = None,
) -> None:
    """Make those of the chart's certificates that are missing, or whose names have changed."""
    from tidelane.pools.kubernetes.certificates import Certificates

    given = {"server": server_host, "gateway": gateway_host}
    hosts = {part: names for part, names in given.items() if names}
    _with_api(lambda api: Certificates(api, namespace, release).ensure(hosts))


def _with_api(work: Callable[["Api"], Awaitable[T]]) -> T:
    import asyncio

    from tidelane.pools.kubernetes.client.api import Api
    from tidelane.pools.kubernetes.client.kubeconfig import load_rest_config

    async def main() -> T:
        api = Api(load_rest_config())
        try:
            return await work(api)
        finally:
            await api.close()

    return asyncio.run(main())
