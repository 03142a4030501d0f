"""Compiles a `loop` node: its turns, its gradient, and the work that is batched over turns."""
