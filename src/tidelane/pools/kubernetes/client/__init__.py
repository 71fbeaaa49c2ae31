"""A small Kubernetes client: calls, an informer, a work queue, and the fields that are read."""
