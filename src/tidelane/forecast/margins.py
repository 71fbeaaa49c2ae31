"""The least headroom that would have met a service's target over the last day."""

import numpy as np

from tidelane.forecast.track import Floats
from tidelane.model.forecasts import SAMPLE_NS, Margin
from tidelane.model.units import MINUTE

BLOCK = 15 * MINUTE // SAMPLE_NS
FORGIVEN_BLOCKS = 4
"""The worst quarter-hours are left out, or one surprise would keep GPUs idle for a day."""


def margin_for(demand: Floats, floors: Floats, lead_ns: int, unserved: float) -> Margin:
    """`floors` is what was known to be coming at each sample. Both are in replicas."""
    if lead_ns <= 0:
        return Margin()
    # What is ordered after one sample has to last until the order after the next is met.
    ahead = 1 + -(-lead_ns // SAMPLE_NS)
    if len(demand) <= ahead + 1:
        return Margin()
    now, later = demand[1:-ahead], demand[1 + ahead :]
    rises = np.maximum(now - demand[: -ahead - 1], 0)
    known = np.flatnonzero(~np.isnan(rises + later))
    if not len(known):
        return Margin()
    now, later, rises, floors = now[known], later[known], rises[known], floors[1 + ahead :][known]
    steepest = max(float((later - now).max()), 0)
    trend = max(float(rises @ (later - now) / (rises @ rises + 1e-12)), 0)
    expected = np.fmax(now + np.minimum(trend * rises, steepest), floors)
    short, blocks = np.maximum(later - expected, 0), known // BLOCK
    short[np.isin(blocks, np.argsort(np.bincount(blocks, short))[-FORGIVEN_BLOCKS:])] = 0
    spread = _spread(short, np.sqrt(expected + 1), unserved * float(later.sum()))
    return Margin(round(trend, 3), round(steepest, 3), round(spread, 3))


def _spread(short: Floats, scale: Floats, allowed: float) -> float:
    """The least z for which the sum of what `short - z * scale` leaves is within the allowed."""
    if short.sum() <= allowed:
        return 0
    short, scale = short[short > 0], scale[short > 0]
    order = np.argsort(-short / scale)
    return float(((np.cumsum(short[order]) - allowed) / np.cumsum(scale[order])).max())
