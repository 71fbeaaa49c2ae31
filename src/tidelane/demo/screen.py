"""The GPUs changing hands, line by line, and the figures at the end."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from tidelane.demo.figures import Figures
from tidelane.demo.scene import DemoHardware, Scene, demo_hardware
from tidelane.model.units import counted, format_size, parse_size
from tidelane.model.views import GpuView, WorkloadView

_BAR = 10
_CELL = 17


def introduce(
    console: Console, hardware: DemoHardware, scene: Scene, traffic: str, seconds: float, link: str
) -> None:
    services = scene.of_type("service")
    sizes = (f"{s['name']} ({format_size(parse_size(s['gpu_memory']))})" for s in services)
    who = f"{counted(len(services), 'model')} and {counted(len(scene.of_type('job')), 'trainer')}"
    sharing = (
        f"{who} in PyTorch share {counted(hardware.gpus, 'GPU')}"
        if hardware.real
        else f"{who} share {counted(hardware.gpus, 'emulated GPU')}: the processes are real, and "
        "run on the CPU.\nAn offload there has no memory to move"
    )
    console.print(
        f"{sharing}.\nModels: {', '.join(sizes)}.\n"
        f"Traffic to chat, played in {seconds:g} s: {traffic}.\n\n"
        f"Watch it in a browser: {link}\n"
    )
    heads = "".join(f"GPU {index}".ljust(_CELL) for index in range(hardware.gpus))
    console.print(f"{'time':7}{'chat':{_BAR + 2}}{heads}offloaded", style="bold")


def moment(
    at_s: float, level: float, gpus: Sequence[GpuView], workloads: Sequence[WorkloadView]
) -> Text:
    minutes = int(at_s // 60)
    when = (
        f"{minutes // 60:02}:{minutes % 60:02}" if minutes < 1440 else f"day {minutes // 1440 + 1}"
    )
    line = Text.assemble(when.ljust(7), (("#" * round(level * _BAR)).ljust(_BAR + 2), "blue"))
    jobs = {each.name: each.state for each in workloads if each.type == "job"}
    for gpu in gpus:
        models = [name for name in gpu.workloads if name not in jobs]
        training = [name for name in gpu.workloads if jobs.get(name) == "running"]
        if training:
            line.append(f"{training[0]}{'+' * bool(models)} ".ljust(_CELL), "green")
        elif models:
            line.append(f"{'/'.join(sorted(models)).upper()} ".ljust(_CELL), "bold blue")
        else:
            line.append("idle".ljust(_CELL), "dim")
    line.append(" ".join(name for name, state in jobs.items() if state == "offloaded"), "yellow")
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
    console.print("\n(Capitals are models. + marks a warm replica beside the job.)\n", style="dim")
    console.print(f"Measured, on {demo_hardware().words}", style="bold")
    for name, value in rows.items():
        console.print(f"  {name:16}{value}")
