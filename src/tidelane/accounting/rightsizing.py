"""From what a workload used to what it should ask for."""

from collections.abc import Iterator
from typing import NamedTuple

from tidelane.accounting.use import Use, percentile, round_up
from tidelane.model.shape import Sharing
from tidelane.model.specs.money import MICRO
from tidelane.model.team_views import Advice
from tidelane.model.units import GIB, SECOND, WHOLE_GPU, format_milli, format_size, roughly

HEADROOM_PERCENT = 25
WORTH_CHANGING_PERCENT = 70
"""A request is left alone unless what would do is at most this much of it."""
TIGHT_PERCENT = 95
MIN_REPLICA_MIB = 8 * GIB
FRACTIONS_MILLI = (250, 500)


class _Finding(NamedTuple):
    kind: str
    requested: str
    recommended: str
    evidence: str
    saving: str
    gpu_milli: int = 0
    """Freed on each node."""
    host_micros: float = 0
    """What the CPU or memory that is freed on each node costs in an hour."""


def advise(use: Use, min_ns: int) -> list[Advice]:
    """Nothing is said of work that may still be warming up, or that died before it got going."""
    if use.measured_ns < (SECOND if use.succeeded else max(min_ns, 1)):
        return []
    findings = [*_gpus(use, min_ns), *_cpu(use), *_memory(use)]
    return [
        Advice(
            id=use.id,
            workload=use.name,
            owner=use.owner,
            queue=use.queue,
            finding=finding.kind,
            requested=finding.requested,
            recommended=finding.recommended,
            evidence=f"{finding.evidence}; measured for {roughly(use.measured_ns)}",
            saving=finding.saving,
            saving_gpus=finding.gpu_milli * use.members / WHOLE_GPU,
            saving_per_hour=_per_hour(use, finding),
            measured_seconds=round(use.measured_ns / SECOND, 1),
        )
        for finding in findings
    ]


def _per_hour(use: Use, finding: _Finding) -> float:
    return (finding.gpu_milli * use.price / WHOLE_GPU + finding.host_micros) * use.members / MICRO


def _gpus(use: Use, min_ns: int) -> Iterator[_Finding]:
    if not (use.shape.gpus and use.card_mib):
        return
    share, claim_mib = use.shape.share_of(use.card_mib)
    milli, peak_mib = use.shape.gpus * share, use.peak_gpu_memory_mib
    requested = f"gpu: {format_milli(milli)}"
    # A replica idles between requests by design, and its time is lent then.
    if not use.service and (use.idle_ns >= max(min_ns, SECOND) or use.idle_ns == use.measured_ns):
        seen = "its GPUs were" if use.gpu else "GPU use is not measured, and its CPU was"
        way_out = "no GPU, or an idle_timeout" if use.ended else "cancel it, or set an idle_timeout"
        evidence = f"{seen} idle for the last {roughly(use.idle_ns)}"
        yield _Finding("idle", requested, way_out, evidence, _freed(use, milli), milli)
        return
    if peak_mib is None:
        return
    needed_mib, busy = _with_headroom(peak_mib, GIB), percentile(use.gpu, 95)
    memory = f"GPU memory peaked at {peak_mib / GIB:.1f}GiB of {claim_mib / GIB:.0f}GiB"
    if use.gpu and not use.service and (enough := _enough_gpu(use, busy, needed_mib)) * 2 <= milli:
        evidence = f"GPU use was at most {busy // 10}% in 95% of samples, and {memory}"
        advised, freed = f"gpu: {format_milli(enough)}", milli - enough
        yield _Finding("gpu", requested, advised, evidence, _freed(use, freed), freed)
    elif share == WHOLE_GPU and needed_mib * 100 <= claim_mib * WORTH_CHANGING_PERCENT:
        left_mib, declared = use.card_mib - needed_mib, use.shape.gpu_memory_mib
        if use.shape.sharing is not Sharing.SOLE and left_mib >= MIN_REPLICA_MIB:
            requested = f"gpu_memory: {format_size(declared)}" if declared else "the whole card"
            guest = "a job" if use.service else "a warm replica"
            saving = f"{left_mib // GIB}GiB of each card for {guest}"
            advised = f"gpu_memory: {format_size(needed_mib)}"
            yield _Finding("share", requested, advised, memory, saving)


def _enough_gpu(use: Use, busy_milli: int, needed_mib: int) -> int:
    """Only the mean of several GPUs is known, so the advice for those is whole GPUs."""
    gpus = use.shape.gpus
    needed = gpus * max(_with_headroom(busy_milli, 1), needed_mib * WHOLE_GPU // use.card_mib)
    if gpus > 1:
        return round_up(needed, WHOLE_GPU)
    return next((milli for milli in FRACTIONS_MILLI if needed <= milli), WHOLE_GPU)


def _cpu(use: Use) -> Iterator[_Finding]:
    asked, busy = use.shape.cpu_milli, percentile(use.cpu, 95)
    if (enough := _with_headroom(busy, 500)) * 100 <= asked * WORTH_CHANGING_PERCENT:
        evidence = f"CPU use was at most {format_milli(busy)} cores in 95% of samples"
        saving = f"{format_milli((asked - enough) * use.members)} cores"
        requested, advised = f"cpu: {format_milli(asked)}", f"cpu: {format_milli(enough)}"
        micros = (asked - enough) * use.cpu_price / 1000
        yield _Finding("cpu", requested, advised, evidence, saving, host_micros=micros)


def _memory(use: Use) -> Iterator[_Finding]:
    asked, peak = use.shape.memory_mib, use.peak_memory_mib
    enough = _with_headroom(peak, GIB if peak > GIB else GIB // 4)
    if not (asked and peak):
        return
    if enough * 100 <= asked * WORTH_CHANGING_PERCENT:
        saving = f"{format_size((asked - enough) * use.members)} of memory"
    elif peak * 100 >= asked * TIGHT_PERCENT:
        saving = "none; it may be killed for want of memory"
    else:
        return
    requested, advised = f"memory: {format_size(asked)}", f"memory: {format_size(enough)}"
    evidence = f"memory peaked at {format_size(peak)}"
    micros = max(asked - enough, 0) * use.memory_price / GIB
    yield _Finding("memory", requested, advised, evidence, saving, host_micros=micros)


def _with_headroom(amount: int, step: int) -> int:
    return max(round_up(amount * (100 + HEADROOM_PERCENT) // 100, step), step)


def _freed(use: Use, milli: int) -> str:
    gpus = format_milli(milli * use.members)
    money = f", {gpus * use.price / MICRO:.2f} an hour" if use.price else ""
    return f"{gpus} GPU{'' if gpus == 1 else 's'}{money}"
