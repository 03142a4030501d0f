"""Timings of single ops."""
