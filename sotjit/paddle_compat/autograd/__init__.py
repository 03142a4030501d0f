"""Paddle's autograd engine: running it, reading its state, and joining compiled code to it."""
