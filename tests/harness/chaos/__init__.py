"""Fault injection on real processes, each cluster in Linux namespaces of its own.

`sandbox` starts a run, `plan` draws its faults from the seed, `faults` injects them into a
`cluster` that is under `load`, and `judge` compares the outcome with what each `job` wrote.
"""
