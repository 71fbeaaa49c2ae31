"""The node autoscaler: when to scale pools up, and when to scale them down."""
