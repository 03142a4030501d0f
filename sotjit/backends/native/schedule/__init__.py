"""Turns primitives into steps over buffers: fusion, layout, tiling and the arena."""
