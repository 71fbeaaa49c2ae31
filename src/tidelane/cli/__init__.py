"""The `tidelane` command."""
