"""An allocation's and a workload's life: starting, changing stage, timing out and ending."""
