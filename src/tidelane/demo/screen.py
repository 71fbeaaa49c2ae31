"""The GPUs changing hands, line by line, and the figures at the end."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from tidelane.demo.figures import Figures
from tidelane.demo.scene import demo_hardware
from tidelane.model.units import counted
from tidelane.model.views import GpuView, WorkloadView

_BAR = 14
_CELL = 12


def introduce(console: Console, traffic: str, seconds: float, link: str) -> None:
    gpus = demo_hardware().gpus
    sharing = (
        f"A PyTorch model server and {counted(gpus, 'trainer')} share {counted(gpus, 'GPU')}"
        if demo_hardware().real
        else f"A model server and {counted(gpus, 'trainer')} share "
        f"{counted(gpus, 'emulated GPU')}: the processes are real, and run on the CPU"
    )
    console.print(
        f"{sharing}.\nTraffic, played in {seconds:g} s: {traffic}.\n\n"
        f"Watch it in a browser: {link}\n"
    )
    heads = "".join(f"GPU {index}".ljust(_CELL) for index in range(demo_hardware().gpus))
    console.print(f"{'time':9}{'traffic':{_BAR + 2}}{heads}", style="bold")


def moment(
    at_s: float, level: float, gpus: Sequence[GpuView], workloads: Sequence[WorkloadView]
) -> Text:
    minutes = int(at_s // 60)
    when = (
        f"{minutes // 60:02}:{minutes % 60:02}" if minutes < 1440 else f"day {minutes // 1440 + 1}"
    )
    line = Text.assemble(when.ljust(9), (("#" * round(level * _BAR)).ljust(_BAR + 2), "blue"))
    paused = {workload.name for workload in workloads if workload.state == "paused"}
    for gpu in gpus:
        if gpu.state == "serving" or paused.intersection(gpu.workloads):
            line.append("SERVING".ljust(_CELL), "bold blue")
        else:
            word = "idle" if gpu.state == "idle" else "training" + "+" * (gpu.state == "shared")
            line.append(word.ljust(_CELL), "dim" if word == "idle" else "green")
    return line


def conclude(console: Console, figures: Figures) -> None:
    def timed(text: str, ms: float | None) -> str:
        return "" if ms is None else f", {text.format(ms)}"

    rows = {
        "GPUs busy": f"{figures.busy_share:.0%}, against {figures.busy_share_reserved:.0%} "
        "when reserved for the peak",
        "Requests": f"{figures.requests}, {figures.failed_requests} failed"
        + timed("{:.0f} ms at p50", figures.latency_p50_ms)
        + timed("{:.0f} ms at p99", figures.latency_p99_ms),
        "Pauses": f"{figures.pauses}" + timed("{:.2f} ms each to stop the job", figures.pause_ms),
        "Offloads": f"{figures.offloads}"
        + timed("{:.0f} ms each to free the GPU", figures.offload_ms),
        "Evictions": f"{figures.evictions}"
        + timed("{:.0f} ms each to checkpoint and leave", figures.eviction_ms),
        "Training steps": f"{figures.training_steps}, {figures.lost_steps} lost",
    }
    console.print("\n(+ marks a warm replica beside the job.)\n", style="dim")
    console.print(f"Measured, on {demo_hardware().words}", style="bold")
    for name, value in rows.items():
        console.print(f"  {name:16}{value}")
