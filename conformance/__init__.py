"""Compares decorated with plain runs, over many cases. Run it with `python -m conformance`."""
