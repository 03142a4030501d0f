"""Turns a finished trace into the Python function that replaces the traced code."""
