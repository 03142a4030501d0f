"""Rules for Paddle's tensors, ops and process-wide state."""
