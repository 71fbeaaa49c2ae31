"""The state in words and tables, for users. Nothing here changes it."""
