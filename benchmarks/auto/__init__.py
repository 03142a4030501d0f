"""Unchanged scripts under `sotjit run --auto`."""
