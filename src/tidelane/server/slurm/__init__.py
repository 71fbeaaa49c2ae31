"""Slurm's commands. They run here, so that the program which a user starts has nothing to load.

`tidelane.batch.remote` is that program. `commands.py` lists them.
"""
