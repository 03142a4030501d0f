"""Turns scheduled steps into an executable for a target."""
