"""Lowerings of `paddle.geometric`: message passing and segment reductions.

A message is a gather of rows, and receiving it is a scatter. Fusion puts the two in one loop, so no
tensor with a row for each edge is stored.
"""

from __future__ import annotations

from sotjit.graph.dtypes import FLOATS, NUMBERS
from sotjit.graph.ir import Meta
from sotjit.graph.sizes import Size
from sotjit.prims import build as p
from sotjit.prims.build import Expr
from sotjit.prims.lowerings.indexing import checked_index
from sotjit.prims.lowerings.registry import lowers
from sotjit.prims.lowerings.scatters import counts_of, extrema_by_index, index_along


def _rows(index: Expr, length: Size, rank: int) -> Expr:
    return index_along(checked_index(index, length, wrap=False), 0, rank)


def _sent(x: Expr, index: Expr) -> Expr:
    return p.gather(x, _rows(index, x.shape[0], x.rank), 0)


def _message(x: Expr, y: Expr, message: str) -> Expr:
    return x + y if message == "ADD" else x * y


def _received(messages: Expr, index: Expr, reduce: str, out: Meta) -> Expr:
    """Reduce the messages that have the same index. A row that gets none is zero."""
    rows, zeros = _rows(index, out.shape[0], messages.rank), p.const(0, out.dtype, out.shape)
    if reduce in ("MAX", "MIN"):
        best = extrema_by_index(
            zeros, messages, rows, 0, "maximum" if reduce == "MAX" else "minimum"
        )
        wins = messages.equals(p.gather(best, rows, 0))
        return p.custom(best, [messages], lambda g: [p.masked(p.gather(g, rows, 0), wins)])
    total = p.index_update(zeros, messages, rows, 0, "add")
    if reduce == "SUM":
        return total
    p.require(out.dtype in FLOATS)
    return total / p.cast(p.maximum(counts_of(rows, 0, out.shape[0]), 1), out.dtype)


@lowers("send_u_recv", NUMBERS)
def send_u_recv(x: Expr, source: Expr, target: Expr, reduce: str, out: Meta) -> Expr:
    return _received(_sent(x, source), target, reduce, out)


@lowers("send_ue_recv", NUMBERS)
def send_ue_recv(
    x: Expr, y: Expr, source: Expr, target: Expr, message: str, reduce: str, out: Meta
) -> Expr:
    return _received(_message(_sent(x, source), y, message), target, reduce, out)


@lowers("send_uv", NUMBERS)
def send_uv(x: Expr, y: Expr, source: Expr, target: Expr, message: str) -> Expr:
    return _message(_sent(x, source), _sent(y, target), message)


@lowers("segment_pool", NUMBERS)
def segment_pool(x: Expr, ids: Expr, reduce: str, out: Meta) -> Expr:
    previous = p.gather(ids, p.iota(ids.shape, 0) - 1, 0)
    return _received(x, p.checked(ids, ids < previous), reduce, out)
