"""Compiles the backward passes of native segments.

`docs/gradients.md` has the table of which route a backward pass takes, and the words used here.
"""
