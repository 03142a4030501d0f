"""Says which tensors native code can hold."""

from __future__ import annotations

from collections.abc import Container

from sotjit.graph.dtypes import COMPLEX, DTYPES, INTEGERS
from sotjit.graph.ir import Var


def is_plain(var: Var, dtypes: Container[str] = (*DTYPES, *COMPLEX)) -> bool:
    """Whether native code can hold the tensor: on the CPU, of a known dtype and size, not empty."""
    meta = var.meta
    return meta.dtype in dtypes and meta.device == "cpu" and not {None, 0} & set(meta.shape)


def is_tracked_index(var: Var) -> bool:
    """Whether it is an integer tensor with a history, as the indices of `topk` have in eager."""
    return var.meta.dtype in INTEGERS and not var.meta.stop_gradient
