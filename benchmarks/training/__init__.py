"""Whole training steps beside PyTorch and JAX."""
