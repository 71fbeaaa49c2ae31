"""A simulation as one HTML file, for a reader who decides on GPUs and has not seen the scenario."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

import tidelane
from tidelane.model.specs.workloads import JobSpec, ServiceSpec
from tidelane.model.units import MILLISECOND, SECOND, format_size, roughly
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
    specs = [arrival.spec for arrival in scenario.arrivals]
    pages = Environment(
        loader=FileSystemLoader([Path(__file__).parent, STATIC]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {
        "percent": _percent,
        "seconds": lambda seconds: _duration(int(seconds * SECOND)),
        "nanoseconds": _duration,
        "size": format_size,
        "whole": "{:,.0f}".format,
    }
    return pages.get_template("report.html").render(
        **by_mode,
        runs=runs,
        modes=MODES,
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
        offloads=Counter(spec.offload != "none" for spec in specs if isinstance(spec, JobSpec)),
        starts=_spread([a.facts.start for a in scenario.arrivals]),
        checkpoints=_spread(
            [every for a in scenario.arrivals if (every := getattr(a.facts, "checkpoint_every", 0))]
        ),
        version=tidelane.__version__,
    )


def _percent(share: float) -> str:
    """Small shares keep two digits, since unserved demand is judged in hundredths of a percent."""
    if 0 < share < 0.00001:
        return "under 0.001%"
    return f"{share * 100:.2g}%" if share < 0.01 else f"{share:.1%}"


def _duration(ns: int) -> str:
    return f"{ns / MILLISECOND:.0f}ms" if 0 < ns < SECOND else roughly(ns)


def _spread(durations_ns: Sequence[int]) -> str:
    ends = sorted({min(durations_ns), max(durations_ns)}) if durations_ns else []
    return " to ".join(map(_duration, ends))
