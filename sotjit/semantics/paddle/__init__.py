"""Paddle's tensors, ops and process-wide state, on symbolic values."""
