"""Splits a graph into native segments and the eager nodes between them."""
