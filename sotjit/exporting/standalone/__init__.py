"""What goes into every export: the C around the runner, the header and the Python package."""
