"""Checks of an installation and of hand-over on a real GPU, for `tidelane doctor`."""
