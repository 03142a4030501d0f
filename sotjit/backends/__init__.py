"""Backends turn a graph into a callable."""
