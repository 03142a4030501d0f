"""Turns primitives into launches over buffers: fusion, layout, tiling and the arena."""
