"""Rolls a `for` loop of symbolic length into one `loop` node."""
