"""Telling users what has happened to their jobs, by webhook and by e-mail."""
