"""Loads executables into this process, and runs their launches."""
