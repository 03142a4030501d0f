"""The native CPU backend: fused LLVM kernels, with one call for each run of nodes."""

from sotjit.backends.native.compiler import (
    compile_graph,
    compile_unlinked,
    target_for,
)
from sotjit.backends.native.llvm.linker import DENIAL
from sotjit.backends.native.runtime.output_pool import release
from sotjit.backends.native.unlinked import UnlinkedGraph

__all__ = ["DENIAL", "UnlinkedGraph", "compile_graph", "compile_unlinked", "release", "target_for"]
