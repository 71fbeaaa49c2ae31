"""Checks of the card, its driver and NVML, which need no cluster."""

import inspect
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

import pynvml

from tidelane.agent.discovery import find_devices
from tidelane.agent.nvml import Nvml
from tidelane.agent.nvml_health import asked
from tidelane.agent.offload import cuda_checkpoint
from tidelane.demo.scene import MIN_CARD_MIB
from tidelane.doctor import programs
from tidelane.doctor.check import Card, Context, Skipped
from tidelane.model.errors import TidelaneError
from tidelane.model.units import GIB, format_size

MAX_IDLE_SHARE = 0.05
"""A display or the driver itself may hold this much of an idle card's memory."""


def choose_card(context: Context) -> None:
    try:
        devices = Nvml()
    except TidelaneError as error:
        if os.path.exists("/dev/nvidiactl") and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            raise TidelaneError(
                f"This machine has NVIDIA's driver, but no GPU can be used ({error}). "
                "Try nvidia-smi."
            ) from None
        raise Skipped(f"Found no NVIDIA GPU ({error}).") from None
    unfit = []
    cards = zip(devices.hardware().devices, devices.read(), strict=True)
    for index, (device, reading) in enumerate(cards):
        name = devices.visible_as(index)
        if reading.fault:
            unfit.append(f"GPU {name} is faulty: {reading.fault}.")
        elif device.memory_mib < MIN_CARD_MIB:
            unfit.append(f"GPU {name} has less than {format_size(MIN_CARD_MIB)}.")
        elif reading.load.used_mib > MAX_IDLE_SHARE * device.memory_mib:
            unfit.append(f"GPU {name} is in use: {format_size(reading.load.used_mib)} is taken.")
        else:
            context.publish(Card(device.model, device.memory_mib, name))
            driver = asked(pynvml.nvmlSystemGetDriverVersion)
            context.note(
                f"Using GPU {name}: {device.model}, {format_size(device.memory_mib)}, "
                f"driver {driver}."
            )
            return
    raise TidelaneError(" ".join([*unfit, "Free a GPU and run this again."]))


def pytorch(context: Context) -> None:
    context.note(programs.run(context, "probes", "versions").strip())


def nvml(context: Context) -> None:
    """It makes the calls that an agent makes, while another process holds a gibibyte."""
    unanswered = _record_nvml_errors()
    devices = find_devices(None, without_gpus=False)
    before = devices.memory(0)
    with _holding_a_gib(context) as pid:
        [reading] = devices.read()
    if unanswered:
        calls = ", ".join(f"{name} ({error})" for name, error in sorted(unanswered.items()))
        context.note(f"Calls with no answer, which the agent does without: {calls}.")
    if not (before and reading.memory):
        raise TidelaneError("NVML does not report the card's memory.")
    if (grown_mib := reading.memory.used_mib - before.used_mib) < GIB:
        raise TidelaneError(f"A process took 1GiB, and NVML shows {grown_mib}MiB more in use.")
    context.note(f"A CUDA context takes {grown_mib - GIB}MiB.")
    if pid not in reading.memory.held_mib:
        raise TidelaneError(
            f"NVML lists processes {sorted(reading.memory.held_mib)} and not {pid}, which uses the "
            "card, so limits on shared GPUs cannot be enforced. In a container, give the agent the "
            "host's process ids."
        )
    context.note(f"NVML lists the process, with {reading.memory.held_mib[pid]}MiB.")


def load_checkpoint_api() -> cuda_checkpoint.Cuda:
    try:
        return cuda_checkpoint.Cuda()
    except SystemExit as absent:
        raise Skipped(f"offload: driver cannot be used: {absent}.") from None


def checkpoint_api(context: Context) -> None:
    cuda = load_checkpoint_api()
    with _holding_a_gib(context) as pid:
        state = cuda.state(pid)
    if state != cuda_checkpoint.RUNNING:
        raise TidelaneError(
            f"cuCheckpointProcessGetState gave {state} for a running CUDA process, "
            "so offload: driver cannot be used here."
        )
    context.note("The driver's checkpoint API sees a running CUDA process.")


@contextmanager
def _holding_a_gib(context: Context) -> Iterator[int]:
    command = programs.command(context, "probes", "hold")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not (holder.stdout and holder.stdout.readline()):
            raise TidelaneError("PyTorch cannot use the GPU. See the check called pytorch.")
        yield holder.pid


def _record_nvml_errors() -> dict[str, str]:
    """The agent passes over calls that fail, so they are caught on their way to it."""
    errors: dict[str, str] = {}

    def watch(name: str) -> None:
        call = getattr(pynvml, name)

        def watched(*arguments: object, **options: object) -> object:
            try:
                return call(*arguments, **options)
            except pynvml.NVMLError as error:
                errors[name] = str(error)
                raise

        setattr(pynvml, name, watched)

    for name in dir(pynvml):
        if name.startswith("nvmlDevice") and inspect.isfunction(getattr(pynvml, name)):
            watch(name)
    return errors
