"""Accepting, completing or refusing a workload's spec."""
