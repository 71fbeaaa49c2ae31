"""What runs on each node, in the DaemonSet."""
