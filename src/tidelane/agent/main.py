"""Starting an agent."""

import gc
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import msgspec

from tidelane.agent import spot_notices
from tidelane.agent.data import cache
from tidelane.agent.devices import visibility
from tidelane.agent.discovery import find_devices
from tidelane.agent.processes import Processes
from tidelane.agent.proxy import Proxy
from tidelane.agent.registration import redeem
from tidelane.agent.runtime import Runtime
from tidelane.agent.tasks import Tasks
from tidelane.agent.uplink import Uplink, keep_to_lease
from tidelane.client.link import ServerLink, stay_linked
from tidelane.client.membership import NodeMembership
from tidelane.gateway.downstream import serving
from tidelane.gateway.upstream import CONNECT_S, MAX_IDLE_S
from tidelane.host.daemon import race
from tidelane.host.home import claim, home, write_private
from tidelane.host.listening import Listening
from tidelane.model.errors import Refused, TidelaneError
from tidelane.model.hardware import Hardware
from tidelane.model.protocol import AGENT_PATH, Hello, Orders, ToAgent
from tidelane.model.reports import Contact
from tidelane.model.states import Phase
from tidelane.model.tickets import Ticket
from tidelane.model.units import NEVER, counted


@dataclass(frozen=True)
class AgentOptions:
    name: str
    listening: Listening = field(default_factory=Listening)
    emulate_gpus: str | None = None
    without_gpus: bool = False
    cpu_milli: int = 0
    memory_mib: int = 0
    """With `cpu_milli`, its part of a machine that it shares; 0 for all that it finds."""
    labels: tuple[tuple[str, str], ...] = ()
    pool: str = ""
    expires_ns: int = NEVER
    ticket: Ticket | None = field(default=None, repr=False)
    cache_dir: Path | None = None
    cache_mib: int | None = None
    """None for half of the cache's disk, and 0 for no cache."""
    runs_pods: bool = False
    """The kubelet mounts their data."""
    amend_hardware: Callable[[Hardware], Hardware] | None = None
    read_notice: spot_notices.Reader | None = None


async def serve(options: AgentOptions, runtime: Runtime | None = None) -> None:
    if "/" in options.name or options.name.startswith("."):
        raise Refused(f"--name: {options.name!r} is not a name. Use letters, digits and . _ -")
    devices = find_devices(options.emulate_gpus, options.without_gpus)
    folder = home() / "agents" / options.name
    claim(folder, "agent")
    if options.ticket:
        await redeem(options.ticket, folder)
    tls = options.listening.tls()
    listener, contact = _bind_proxy(folder / "contact.json", options.listening)
    machine, cache_folder = devices.hardware(), cache.folder_for(folder, options.cache_dir)
    found = scheduled = msgspec.structs.replace(
        machine,
        cpu_milli=options.cpu_milli or machine.cpu_milli,
        memory_mib=options.memory_mib or machine.memory_mib,
        labels=options.labels,
        cache_mib=cache.size_mib(cache_folder, options.cache_mib),
    )
    greeted = False

    def on_orders(orders: Orders) -> None:
        nonlocal scheduled, greeted
        scheduled = orders.hardware or scheduled
        tasks.follow(orders)
        if not greeted:
            greeted = True
            gpus = counted(len(scheduled.devices), "emulated GPU" if found.emulated else "GPU")
            print(f"Agent {options.name} ready with {gpus}", flush=True)

    def has_work() -> bool:
        return any(task.status.phase is not Phase.EXITED for task in tasks.by_id.values())

    membership = NodeMembership(folder / "cluster", bool(options.ticket or options.pool), has_work)

    async def talk(link: ServerLink) -> None:
        unknown = has_work() and not membership.fingerprint
        hello = Hello(options.name, found, contact, options.pool, options.expires_ns, unknown)
        hello = msgspec.structs.replace(hello, moves_data=not options.runs_pods)
        await Uplink(link, tasks, on_orders).talk(hello)

    async with _replica_session() as session:
        tasks = Tasks(
            folder / "tasks",
            runtime or Processes(),
            session,
            lambda launch: visibility(devices, scheduled, launch.devices),
            devices,
            None if options.runs_pods else cache_folder,
        )
        tasks.sampler.amend = options.amend_hardware
        tasks.adopt()
        async with serving(Proxy(tasks, contact.proxy_key).handle, listener, tls):
            gc.freeze()
            duties = [stay_linked(AGENT_PATH, ToAgent, talk, membership), keep_to_lease(tasks)]
            if options.read_notice:
                duties.append(spot_notices.watch(options.read_notice, tasks.sampler.note_notice))
            await race(*duties)


def _replica_session() -> aiohttp.ClientSession:
    """For the agent's own calls: probes, sleeping and waking."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=MAX_IDLE_S),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept-Encoding",),
    )


def _bind_proxy(path: Path, listening: Listening) -> tuple[socket.socket, Contact]:
    """Keep the last port and key if possible, so that gateways' routes stay good over a restart."""
    try:
        saved = contact = msgspec.json.decode(path.read_bytes(), type=Contact)
    except (OSError, msgspec.DecodeError):
        saved = None
        contact = Contact(instance=secrets.token_hex(8), proxy_key=secrets.token_hex(16))
    listener = None
    with suppress(TidelaneError):
        last_port = urlsplit(contact.proxy_url).port or 0
        listener = replace(listening, port=listening.port or last_port).bind()
    listener = listener or listening.bind()
    url = listening.url(listener)
    contact = msgspec.structs.replace(contact, proxy_url=url, address=urlsplit(url).hostname)
    if contact != saved:  # So that an agent can restart on a full disk.
        write_private(path, msgspec.json.encode(contact))
    return listener, contact
