"""Symbolic values, and the journal of what the trace does to the real ones."""
