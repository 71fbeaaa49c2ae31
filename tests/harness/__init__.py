"""What tests are built from: a core with obedient agents, and a cluster of real processes."""
