"""The ladder on a real GPU, through the running product. See `python -m benchmarks.gpu --help`."""
