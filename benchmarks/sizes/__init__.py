"""Calls at sizes that were never seen."""
