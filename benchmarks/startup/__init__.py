"""The wait for tracing and compiling."""
