"""Directives that steer tracing: graph breaks, code to leave alone, and marks on nodes."""
