"""The least headroom that would have met a service's target over the last day."""

import numpy as np

from tidelane.forecast.track import Floats
from tidelane.model.forecasts import SAMPLE_NS, Margin
from tidelane.model.specs.scaling import ScalingFields
from tidelane.model.units import MINUTE

BLOCK = 15 * MINUTE // SAMPLE_NS
FORGIVEN_BLOCKS = 4
"""The worst quarter-hours are left out, or one surprise would keep GPUs idle for a day."""


def margin_for(demand: Floats, floors: Floats, lead_ns: int, spec: ScalingFields) -> Margin:
    """`floors` is what was known to be coming at each sample. Both are in replicas."""
    lead_ns -= spec.max_wait
    # What is ordered after one sample has to last until the order after the next is met.
    ahead = 1 + -(-lead_ns // SAMPLE_NS)
    if lead_ns <= 0 or len(demand) <= ahead + 1:
        return Margin()
    now, later = demand[1:-ahead], demand[1 + ahead :]
    # That moment lies between two samples. Rounding it up would put a cliff in the headroom.
    later = later + (demand[ahead:-1] - later) * (-lead_ns % SAMPLE_NS / SAMPLE_NS)
    rises = np.maximum(now - demand[: -ahead - 1], 0)
    known = np.flatnonzero(~np.isnan(rises + later))
    if not len(known):
        return Margin()
    now, later, rises, floors = now[known], later[known], rises[known], floors[1 + ahead :][known]
    steepest = max(float((later - now).max()), 0)
    trend = max(float(rises @ (later - now) / (rises @ rises + 1e-12)), 0)
    expected = np.fmax(now + np.minimum(trend * rises, steepest), floors)
    # A replica that has yet to go idle counts, unless it will be gone before the lead is over.
    held = _highest_of_last(expected, max(spec.idle_timeout - lead_ns, 0) // SAMPLE_NS + 1)
    short = np.maximum(later - np.maximum(np.ceil(held - 1e-6), spec.replicas.min), 0)
    blocks = known // BLOCK
    forgiven = np.argsort(np.bincount(blocks, short))[-FORGIVEN_BLOCKS:]
    missed = (short > 0) & ~np.isin(blocks, forgiven)
    spread = _spread(held[missed], later[missed], spec.max_unserved * float(later.sum()))
    return Margin(round(trend, 3), round(steepest, 3), round(spread, 3))


def _highest_of_last(values: Floats, count: int) -> Floats:
    highest, covered = values.copy(), 1
    while covered < min(count, len(values)):
        back = min(covered, count - covered)
        highest[back:] = np.maximum(highest[back:], highest[:-back])
        covered += back
    return highest


def _spread(expected: Floats, demand: Floats, allowed: float) -> float:
    """The least with which the shortfall, after rounding up to whole replicas, is allowed."""
    scale = np.sqrt(expected + 1)

    def is_enough(spread: float) -> bool:
        supply = np.ceil(expected + spread * scale - 1e-6)
        return bool(np.maximum(demand - supply, 0).sum() <= allowed)

    if is_enough(0):
        return 0
    low, high = 0.0, float(((demand - expected) / scale).max()) + 0.001
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high
