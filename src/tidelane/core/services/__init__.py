"""The replica autoscaler: how many replicas each service gets, awake and asleep."""
