"""Deciding. Deterministic, with one writer: no clock, I/O, thread, global random or SDK."""
