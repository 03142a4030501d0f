"""Compiles the backward passes of native segments."""
