"""Symbolic values, and the journal of the side effects that a trace has on real objects."""
