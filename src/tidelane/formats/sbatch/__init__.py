"""Slurm batch scripts into job specs."""
