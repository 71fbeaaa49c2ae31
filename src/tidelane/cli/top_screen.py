"""The dashboard's front page, for a terminal."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from tidelane.cli.output import age, plain
from tidelane.client.transport import Transport
from tidelane.model.errors import Unavailable
from tidelane.model.overview import GpuUse, Overview, Tide
from tidelane.model.units import counted

EVERY_S = 1.0
MAX_ROWS = 8
_BLOCKS = " ▁▂▃▄▅▆▇█"
# Each use has a character of its own, so the bar also reads without colour.
_LOOKS = {
    "serving": ("█", "blue"),
    "training": ("▓", "green"),
    "held": ("▒", "cyan"),
    "idle": ("░", "bright_black"),
    "down": ("x", "red"),
}
_HANDOVER_HEAD = ("LATEST HAND-OVERS", "RUNG", "TIMES", "EACH TOOK", "GPU-SECONDS LOST", "AGO")


def show(server: Transport, once: bool) -> None:
    console = Console(highlight=False, markup=False)

    def screen() -> Group:
        now, tide = server.call("GET", "/overview", Overview), server.call("GET", "/history", Tide)
        return Group(*_parts(now, tide, min(console.width, 120)))

    latest = screen()
    if once or not console.is_terminal:
        console.print(latest)
        return
    with (
        suppress(KeyboardInterrupt),
        Live(latest, console=console, screen=True, auto_refresh=False) as live,
    ):
        while True:
            time.sleep(EVERY_S)
            try:
                live.update(latest := screen(), refresh=True)
            except Unavailable as outage:
                live.update(Group(Text(plain(outage), "red"), latest), refresh=True)


def _parts(now: Overview, tide: Tide, width: int) -> Iterator[RenderableType]:
    if not now.nodes:
        yield 'No node has joined yet. Start one with "tidelane agent".'
        return
    gpus = counted(round(now.gpus.total), "emulated GPU" if now.emulated else "GPU")
    yield Text.assemble((gpus, "bold"), f"   Nodes: {_counts(now.nodes)}")
    yield f"Workloads: {_counts(now.workloads)}"
    yield _bar(now.gpus, width)
    yield ""
    digits = max(len(f"{now.gpus.total:.1f}"), 6)
    for use, (mark, colour) in _LOOKS.items():
        if use != "down" or now.gpus.down:
            label = f" {use:9}{getattr(now.gpus, use):{digits}.1f} "
            past = _sparkline(tide.series[use], now.gpus.total, width - len(mark + label))
            yield Text.assemble((mark, colour), label, (past, colour))
    hours = tide.gpu_hours
    worth = f" ({tide.reclaimed_value:,.2f} {tide.currency})" if tide.reclaimed_value else ""
    working = (hours.serving + hours.training) / (hours.total or 1)
    yield (
        f"\nLast {tide.window}: {working:.0%} at work, {tide.reclaimed_gpu_hours:,.2f} GPU-hours "
        f"reclaimed{worth}, {tide.lost_gpu_hours:,.2f} lost"
    )
    yield from _table(
        ("SERVICE", "READY", "NEEDED", "REQUESTS/S", "P99"),
        [
            (
                s.name,
                s.ready,
                f"{s.demand:.1f}",
                f"{s.requests_per_second:.1f}",
                _ms(s.latency_p99_ms),
            )
            for s in now.services
        ],
    )
    yield from _table(
        _HANDOVER_HEAD,
        [
            (
                o.name,
                o.rung,
                o.count,
                _ms(o.mean_seconds * 1000),
                round(o.lost_gpu_seconds),
                age(o.time),
            )
            for o in now.handovers
        ],
    )


def _counts(by_state: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {state}" for state, count in by_state.items()) or "none"


def _bar(gpus: GpuUse, width: int) -> Text:
    ends = accumulate((getattr(gpus, use) / (gpus.total or 1) * width for use in _LOOKS), initial=0)
    cells = (round(end) - round(start) for start, end in pairwise(ends))
    looks = zip(_LOOKS.values(), cells, strict=True)
    return Text.assemble(*((mark * count, colour) for (mark, colour), count in looks))


def _sparkline(series: Sequence[float | None], top: float, width: int) -> str:
    each = max(-(-len(series) // max(width, 1)), 1)
    slices = (series[start : start + each] for start in range(0, len(series), each))
    means = (sum(filter(None, part)) / len(part) for part in slices)
    return "".join(_BLOCKS[round(min(mean / (top or 1), 1) * 8)] for mean in means)


def _ms(milliseconds: float | None) -> str:
    return "-" if milliseconds is None else f"{milliseconds:,.1f} ms"


def _table(head: Sequence[str], rows: Sequence[Iterable[object]]) -> Iterator[RenderableType]:
    if rows:
        table = Table(*head, box=None, pad_edge=False)
        for row in rows[:MAX_ROWS]:
            table.add_row(*(Text(plain(cell)) for cell in row))
        yield from ("", table)
