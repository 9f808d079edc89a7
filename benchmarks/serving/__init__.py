"""The serving benchmarks. See `python -m benchmarks.serving --help`."""
