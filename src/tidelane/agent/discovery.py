"""Finding a node's accelerators: through NVML, or emulated."""

from tidelane.agent.devices import Declared, Devices
from tidelane.model.amounts import Gpus
from tidelane.model.errors import Refused, TidelaneError
from tidelane.model.hardware import Device, known_memory_mib, vendor_of
from tidelane.model.units import parse_size


def find_devices(emulate: str | None, without_gpus: bool) -> Devices:
    if emulate:
        return Declared(_emulated(emulate))
    if without_gpus:
        return Declared()
    from tidelane.agent.nvml import Nvml

    try:
        return Nvml()
    except TidelaneError as error:
        raise TidelaneError(
            f"found no GPU ({error}). To try Tidelane on the CPU add --emulate-gpus H100:8; "
            "for a node without NVIDIA GPUs add --no-gpus."
        ) from None


def _emulated(text: str) -> tuple[Device, ...]:
    wanted, _, size = text.partition("@")
    try:
        gpus = Gpus.parse(wanted)
        model = gpus.models[0] if gpus.models else "H100"
        memory_mib = parse_size(size) if size else known_memory_mib(model)
    except ValueError as error:
        raise Refused(f"--emulate-gpus: {error}") from None
    if not memory_mib:
        raise Refused(
            f"--emulate-gpus: the memory of a {model} is not known. Add it, like {wanted}@24GiB."
        )
    return (Device(model, memory_mib, vendor=vendor_of(model)),) * gpus.count
