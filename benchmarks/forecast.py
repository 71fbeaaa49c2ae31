"""The forecast against two rules of thumb, in a rolling backtest on public traffic."""

import os
import time
from pathlib import Path

import numpy as np

from tidelane.cli.output import print_table
from tidelane.forecast.backtest import backtest
from tidelane.forecast.forecaster import KEPT_NS, Forecaster
from tidelane.formats.traffic import read_traffic
from tidelane.model.records import Workload
from tidelane.model.shape import shape_of
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.units import MINUTE, SECOND

DAY_S = 86_400
MAX_PREDICTIONS = 1000


def main():
    rows = []
    for path in sorted(Path(os.environ["TIDELANE_REFERENCE"], "data/traffic").glob("*.csv")):
        series = read_traffic(path)
        if series.times_s[-1] < 2 * DAY_S:
            continue
        step_s = np.median(np.diff(series.times_s))
        values = np.full(round(series.times_s[-1] / step_s) + 1, np.nan)
        values[np.rint(np.array(series.times_s) / step_s).astype(int)] = series.values
        for steps, quantile in ((1, 0.9), (1, 0.95), (1, 0.99), (3, 0.95)):
            record = backtest(values, round(DAY_S / step_s), MAX_PREDICTIONS, steps, quantile)
            rules = (record.loss_of_last_value, record.loss_of_yesterday)
            ratios = (f"{record.loss / loss:.2f}" for loss in rules)
            ahead = f"{steps * step_s / 60:g} min"
            rows.append([path.stem, ahead, quantile, f"{record.covered:.1%}", *ratios])
    head = ["SERIES", "AHEAD", "QUANTILE", "COVERED", "LOSS / LAST VALUE", "LOSS / YESTERDAY"]
    print_table(head, rows)
    print(f"\nAn update on a full history takes {update_ms():.1f} ms, the slowest of 20.")


def update_ms():
    spec = parse_spec({"type": "service", "name": "s", "replicas": "1..99", "offload": "vllm"})
    service = Workload("s", "s", "ada", spec, shape_of(spec), 1, 0)
    times_s = np.arange(0, KEPT_NS // SECOND, 5)
    forecaster = Forecaster()
    forecaster.seed(KEPT_NS, times_s, np.random.default_rng(0).poisson(200, len(times_s)))
    took_s = []
    for _ in range(20):
        began_s = time.perf_counter()
        forecaster.forecast(KEPT_NS, service, 5 * SECOND, MINUTE)
        took_s.append(time.perf_counter() - began_s)
    return max(took_s) * 1000


if __name__ == "__main__":
    main()
