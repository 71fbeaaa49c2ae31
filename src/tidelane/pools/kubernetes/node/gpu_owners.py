"""To which pod the kubelet has given each GPU. The device plug-in notes it for the agent."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tidelane.host.home import home, write_private
from tidelane.model.hardware import Device, Hardware

Owners = dict[str, str]
"""`NAMESPACE/POD`, or nothing for a free one, by the id that the platform's plug-in gave it."""


def write(owners: Owners) -> None:
    write_private(_file(), msgspec.json.encode(owners))


def with_owners(hardware: Hardware, holders_namespace: str) -> Hardware:
    """Unchanged where no device plug-in of Tidelane's has run."""
    try:
        owners = msgspec.json.decode(_file().read_bytes(), type=Owners)
    except (OSError, msgspec.DecodeError):
        return hardware
    cards, devices = _by_card(owners), list[Device]()
    for index, device in enumerate(hardware.devices):
        # NVIDIA's plug-in names a GPU by its UUID, and Google's by its device node.
        minor = (
            index if hardware.emulated else None if device.uuid in cards else _minor(device.uuid)
        )
        ids = cards.get(device.uuid) or cards.get(f"nvidia{minor}", [])
        devices.append(_owned(device, {id_: owners[id_] for id_ in ids}, f"{holders_namespace}/"))
    return replace(hardware, devices=tuple(devices))


def one_per_card(ids: Iterable[str]) -> list[str]:
    return [shares[0] for shares in _by_card(ids).values()]


def _owned(device: Device, shares: Owners, ours: str) -> Device:
    if not shares:
        return replace(device, withheld="not offered by the node's GPU device plug-in")
    device = replace(device, kubelet_id=next(iter(shares)))
    if foreign := [pod for pod in shares.values() if pod and not pod.startswith(ours)]:
        return replace(device, withheld=f"given to the pod {foreign[0]}")
    holders = {pod.removeprefix(ours) for pod in shares.values()}
    return device if "" in holders else replace(device, holders=tuple(sorted(holders)))


def _by_card(ids: Iterable[str]) -> dict[str, list[str]]:
    """With time-slicing, a card is offered several times: as `UUID::N`, or `nvidia0/vgpuN`."""
    cards = defaultdict(list)
    for id_ in sorted(ids):
        cards[re.split("::|/vgpu", id_)[0]].append(id_)
    return dict(cards)


@cache
def _minor(uuid: str) -> int | None:
    import pynvml

    try:
        return int(pynvml.nvmlDeviceGetMinorNumber(pynvml.nvmlDeviceGetHandleByUUID(uuid)))
    except pynvml.NVMLError:
        return None


def _file() -> Path:
    return home() / "gpu-owners.json"
