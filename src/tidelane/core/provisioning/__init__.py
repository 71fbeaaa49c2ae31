"""The node autoscaler: when to get nodes from pools, and when to give them back."""
