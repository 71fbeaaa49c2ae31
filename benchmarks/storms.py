"""A thousand seeded storms of server crashes and provider faults. The first broken rule ends it."""

from benchmarks.figures import heading, row
from harness.stormy_cloud import weather

SEEDS = 1000

if __name__ == "__main__":
    heading(f"{SEEDS} storms, with no leaked instance and no pool above its limit (simulated)")
    counts = [(storm.crashes, len(storm.created)) for storm in map(weather, range(SEEDS))]
    row("Server crashes", str(sum(crashes for crashes, _ in counts)))
    row("Instances created", str(sum(created for _, created in counts)))
