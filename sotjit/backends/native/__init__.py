"""The native CPU backend: fused LLVM kernels, with one call for each run of nodes."""

from sotjit.backends.native.compiler import Outline, compile_graph, outline_of, target_for
from sotjit.backends.native.runtime.pool import release

__all__ = ["Outline", "compile_graph", "outline_of", "release", "target_for"]
