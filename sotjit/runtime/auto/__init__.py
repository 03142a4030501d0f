"""Decides which undecorated code is hot, and what compiling it may cost."""
