"""Rewrites of primitives that keep their meaning."""
