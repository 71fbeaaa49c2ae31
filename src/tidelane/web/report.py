"""A simulation as one HTML file, for a reader who decides on GPUs and has not seen the scenario."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

import tidelane
from tidelane.accounting.loss import CAUSES
from tidelane.model.specs.money import PriceSpec
from tidelane.model.specs.workloads import JobSpec, ServiceSpec
from tidelane.model.units import DAY, HOUR, MILLISECOND, MINUTE, SECOND, format_size
from tidelane.sim.results import Result, gpus_saved
from tidelane.sim.scenario import Scenario
from tidelane.web import STATIC
from tidelane.web.plots import SIDE, plot

MODES = {
    "static": ("Reserve for the peak", "Each service keeps the GPUs that its peak needs."),
    "evict": ("Lend and evict", "Jobs borrow idle GPUs, and are killed when a service needs them."),
    "tidal": ("Tidelane", "Jobs borrow idle GPUs, and are paused or offloaded where they can be."),
}


def render(scenario: Scenario, results: Sequence[Result], sources: Sequence[str]) -> str:
    """`results` has one run of each mode."""
    by_mode = {result.mode: result for result in results}
    runs = [by_mode[mode] for mode in MODES]
    top_gpus = max(max(run.timeline.capacity) for run in runs if run.timeline) or 1
    pages = Environment(
        loader=FileSystemLoader([Path(__file__).parent, STATIC]),
        autoescape=True,
        undefined=StrictUndefined,
    )
    pages.filters |= {
        "percent": _percent,
        "seconds": lambda seconds: _duration(int(seconds * SECOND)),
        "nanoseconds": _duration,
        "size": format_size,
        "name": lambda path: Path(path).name,
        "whole": "{:z,.0f}".format,
        "tenths": lambda amount: f"{amount:z,.1f}".removesuffix(".0"),
    }
    return pages.get_template("report.html").render(
        **by_mode,
        runs=runs,
        modes=MODES,
        causes=CAUSES,
        saved={run.mode: gpus_saved(run, by_mode["static"]) for run in runs},
        plots={r.mode: plot(r.timeline, r.seconds, top_gpus) for r in runs if r.timeline},
        side=SIDE,
        sources=sources,
        settings=scenario.settings,
        nodes=len(scenario.nodes),
        models=Counter(d.model for node in scenario.nodes.values() for d in node.devices),
        pools=[spec.name for spec in scenario.declarations if spec.type == "pool"],
        services=[(a.spec, a.facts) for a in scenario.arrivals if isinstance(a.spec, ServiceSpec)],
        traffic=scenario.traffic,
        offloads=_jobs_by_offload(scenario),
        starts=_spread([a.facts.start for a in scenario.arrivals]),
        checkpoints=_spread(
            [every for a in scenario.arrivals if (every := getattr(a.facts, "checkpoint_every", 0))]
        ),
        steps=_spread([step for a in scenario.arrivals if (step := getattr(a.facts, "step", 0))]),
        price=_price(scenario),
        version=tidelane.__version__,
    )


def _jobs_by_offload(scenario: Scenario) -> Counter[bool]:
    counts: Counter[bool] = Counter()
    for arrival in scenario.arrivals:
        if isinstance(spec := arrival.spec, JobSpec):
            counts[spec.offload != "none"] += len(spec.array_indexes()) or 1
    return counts


def _price(scenario: Scenario) -> tuple[float, str] | None:
    """Per GPU-hour, with its currency. Of several the lowest, so as not to flatter."""
    prices = [s for s in scenario.declarations if isinstance(s, PriceSpec) and s.tier is None]
    currency = next((spec.currency for spec in prices if spec.currency), "USD")
    amounts = [spec.price for spec in prices if spec.price is not None]
    return (min(amounts) / 10**6, currency) if amounts else None


def _percent(share: float) -> str:
    """Small shares keep two digits, since unserved demand is judged in hundredths of a percent."""
    if 0 < share < 0.00001:
        return "under 0.001%"
    return f"{share * 100:.2g}%" if share < 0.01 else f"{share:.1%}"


def _duration(ns: int) -> str:
    """In words, since `1m` may be a month to this reader."""
    for unit, size in (("day", DAY), ("hour", HOUR), ("minute", MINUTE), ("second", SECOND)):
        if ns >= size:
            return f"{round(ns / size, 1):g} {unit}{'' if round(ns / size, 1) == 1 else 's'}"
    return f"{ns / MILLISECOND:.0f} ms"


def _spread(durations_ns: Sequence[int]) -> str:
    ends = sorted({min(durations_ns), max(durations_ns)}) if durations_ns else []
    return " to ".join(map(_duration, ends))
