"""What stands in for Slurm around a batch script: its output files, its signal, and `srun`.

The server sends this package along with each launch, because a container has no Tidelane. So it
imports nothing but itself and the standard library of Python 3.9.
"""
