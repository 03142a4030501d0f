"""Runs compiled steps."""
