"""The single workloads that `python -m benchmarks` times, with their workers and report."""
