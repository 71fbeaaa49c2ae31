"""Running simulations with a progress bar, and printing what they found."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console
from rich.progress import Progress as Bar

from tidelane.accounting.loss import CAUSES
from tidelane.cli.connecting import transport
from tidelane.cli.output import plain, print_facts, print_json, print_table
from tidelane.formats.pod_lists import read_nodes, read_pods
from tidelane.formats.spec_files import to_yaml
from tidelane.model.errors import Problem, Refused, TidelaneError
from tidelane.model.forecasts import Snapshot
from tidelane.model.idle_report import NOTABLE_SHARE
from tidelane.model.units import SECOND, roughly
from tidelane.sim.event_log import EventLog
from tidelane.sim.modes import Mode
from tidelane.sim.packing import pack
from tidelane.sim.results import Result, gpus_saved
from tidelane.sim.runs import Progress, simulate
from tidelane.sim.scenario import Scenario


def run_modes(scenario: Scenario, modes: Sequence[Mode], events: Path | None) -> list[Result]:
    results = []
    for mode in modes:
        with _event_log(events) as log, _progress_bar(mode) as progress:
            results.append(simulate(scenario, mode, log, progress))
    return results


def run_packing(nodes: Path, jobs: Path, events: Path | None, as_json: bool) -> None:
    hardware, pods = read_nodes(nodes), read_pods(jobs)
    with _event_log(events) as log, _progress_bar("packing") as progress:
        packing = pack(hardware, pods, log, progress)
    if as_json:
        print_json(packing)
        return
    print_facts(
        {
            "GPUs allocated": f"{packing.allocation:.2%} of {packing.gpus}",
            "Pods": f"{packing.placed} placed, {packing.rejected} dropped",
            "Multi-GPU pods placed by 90% load": f"{packing.multi_gpu_placed:.1%}",
        }
    )


def run_replay(recording: Path, events: Path | None, as_json: bool) -> None:
    from tidelane.sim.replay import replay

    with _event_log(events) as log:
        found = replay(recording, log)
    if as_json:
        print_json(found)
    if found.differs_at_line:
        raise TidelaneError(f"{recording}:{found.differs_at_line}: this step comes out otherwise.")
    if not as_json:
        print(f"All {found.steps} steps came out the same, with {found.changes} changes.")


def take_snapshot(folder: Path) -> None:
    snapshot = transport().call("GET", "/snapshot", Snapshot)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "scenario.yaml").write_text(to_yaml(snapshot.specs))
        for name, points in snapshot.traffic.items():
            rows = "".join(f"{time_s:.0f},{requests:.3f}\n" for time_s, requests in points)
            (folder / Path(name).name).write_text(f"time_s,requests\n{rows}")
    except OSError as error:
        raise _unwritable(folder, error) from None


def show(results: Sequence[Result], as_json: bool) -> None:
    if as_json:
        figures = {result.mode: _figures(result, results) for result in results}
        print_json(figures if len(results) > 1 else figures[results[0].mode])
        return
    last = results[-1]
    left_out = f", the first {_duration(last.warm_up_s)} left out" if last.warm_up_s else ""
    print(f"Simulated {_duration(last.seconds)} on {last.fleet}{left_out}.\n")
    columns = [_column(result, results) for result in results]
    rows = ([name, *(column.get(name) for column in columns)] for name in columns[-1])
    print_table(["", *(result.mode.upper() for result in results)], rows)
    _print_remedies(last)
    for result in results:
        for outage in result.outages:
            print(f"\n{result.mode}: {plain(outage.verdict)}")
    if last.jobs:
        print()
        _print_jobs(results)
        if any(jobs.started < jobs.submitted for result in results for jobs in result.jobs):
            print("\nThese waits are of the jobs that started. Those at the top include the rest.")
    if last.request_waits:
        print("\nHow long requests waited for a replica:\n")
        _print_request_waits(results)


def _print_remedies(result: Result) -> None:
    shares = msgspec.structs.asdict(result.loss)
    for name in sorted(shares, key=shares.__getitem__, reverse=True):
        if shares[name] >= NOTABLE_SHARE:
            cause = CAUSES[name]
            print(f"\n{cause.title.capitalize()} ({shares[name]:.1%}): {cause.remedy}")


def _figures(result: Result, results: Sequence[Result]) -> dict[str, Any]:
    figures: dict[str, Any] = msgspec.to_builtins(result)
    del figures["timeline"]
    figures |= figures.pop("extras")
    if len(results) > 1:
        figures["gpus_saved"] = gpus_saved(result, results[0])
    return figures


def _column(result: Result, results: Sequence[Result]) -> dict[str, object]:
    column: dict[str, object] = {
        "Goodput": f"{result.goodput:.1%}",
        "  serving": f"{result.serving:.1%}",
        "  training": f"{result.training:.1%}",
        "Not goodput": f"{1 - result.goodput:z.1%}",
        **{f"  {each.title}": f"{getattr(result.loss, name):.1%}" for name, each in CAUSES.items()},
        "Allocated": f"{result.allocation:.1%}",
        "Demand unserved": f"{result.unserved:.3%}",
        "Work lost, GPU-hours": f"{result.lost_gpu_hours:.1f}",
        "Wait, median": _duration(result.wait_median_s),
        "Wait, 95th percentile": _duration(result.wait_p95_s),
    }
    column["Jobs never started"] = sum(jobs.submitted - jobs.started for jobs in result.jobs)
    for event in ("finished", "offloaded", "evicted", "rejected"):
        column[f"Jobs {event}"] = result.events.get(event, 0)
    if len(results) > 1:
        column["GPUs saved"] = f"{gpus_saved(result, results[0]):g}"
    for name, value in result.extras.items():
        if isinstance(value, int | float):
            column[name.replace("_", " ").capitalize()] = f"{value:,.2f}"
    return column


def _print_jobs(results: Sequence[Result]) -> None:
    print_table(
        ["MODE", "JOB GPUS", "JOBS", "STARTED", "FINISHED", "TRAINING", "MEDIAN WAIT", "P95 WAIT"],
        (
            [
                result.mode,
                f"{jobs.gpus:g}{' (gang)' if jobs.gang else ''}",
                *(jobs.submitted, jobs.started, jobs.finished, f"{jobs.training_share:.1%}"),
                *(
                    _duration(wait_s) if jobs.started else ""
                    for wait_s in (jobs.started_wait_median_s, jobs.started_wait_p95_s)
                ),
            ]
            for result in results
            for jobs in result.jobs
        ),
    )


def _print_request_waits(results: Sequence[Result]) -> None:
    print_table(
        ["MODE", "SERVICE", "REQUESTS", "WAITED", "OVER 5S", "TIMED OUT", "P99", "LONGEST"],
        (
            [
                *(result.mode, name, waits.requests),
                *(f"{part:.2%}" for part in (waits.waited, waits.over_5s, waits.timed_out)),
                *(f"{seconds:.1f}s" for seconds in (waits.p99_s, waits.max_s)),
            ]
            for result in results
            for name, waits in result.request_waits.items()
        ),
    )


def _duration(seconds: float) -> str:
    return roughly(int(seconds * SECOND))


def _unwritable(path: Path, error: OSError) -> Refused:
    return Refused(Problem(f"cannot write it: {(error.strerror or '').lower()}.", place=str(path)))


@contextmanager
def _event_log(path: Path | None) -> Iterator[EventLog | None]:
    if path is None:
        yield None
        return
    try:
        file = path.open("wb")
    except OSError as error:
        raise _unwritable(path, error) from None
    with file:
        yield EventLog(file)


@contextmanager
def _progress_bar(label: str) -> Iterator[Progress]:
    console = Console(stderr=True)
    with Bar(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(label, total=1)
        yield lambda done: bar.update(task, completed=done)
