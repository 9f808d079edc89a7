"""Every GPU check and benchmark: `python -m benchmarks.gpu`."""
