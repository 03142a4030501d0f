"""Times sotjit beside its peers. Run it with `python -m benchmarks`."""
