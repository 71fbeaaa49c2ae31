"""Data sets in a node's cache, and checkpoints that follow a job through a bucket.

Transfers run in processes of their own, so that they never delay the reflex.
"""
