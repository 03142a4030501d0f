"""The native CPU backend: fused LLVM kernels, with one call for each run of nodes."""

from sotjit.backends.native.compiler import compile_graph
from sotjit.backends.native.runtime.pool import release

__all__ = ["compile_graph", "release"]
