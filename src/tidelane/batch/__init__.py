"""What stands in for Slurm around a batch script: its output files, its signal, and `srun`.

The server sends this package along with each launch, because a container has no Tidelane. So it
imports nothing but itself and the standard library of Python 3.9.

Every job waits for `member` to be imported. So what that needs leaves out `typing`, `dataclasses`,
`tempfile` and `shutil`, which together take as long as the rest.
"""
