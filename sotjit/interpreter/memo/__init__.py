"""Memoisation of traced calls: a call that repeats is replayed from a summary."""
