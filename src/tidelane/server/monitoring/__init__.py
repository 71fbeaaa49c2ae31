"""What the fleet is doing and has done, for the dashboard, `top` and Prometheus.

Readers never walk the cluster. One background pass does, in slices too short to hold up a decision,
and every reader gets its result. So ten open dashboards cost little more than none.
"""
