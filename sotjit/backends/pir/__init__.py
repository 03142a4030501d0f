"""The backend that runs a graph on Paddle's own executor."""

from sotjit.backends.pir.compiler import compile_graph

__all__ = ["compile_graph"]
