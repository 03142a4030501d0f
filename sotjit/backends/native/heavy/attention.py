"""Attention and its gradients, a block of queries at a time so that the scores stay in cache."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from sotjit.backends.native import machine, threads, vmath
from sotjit.backends.native.heavy import gemm
from sotjit.backends.native.heavy.arrays import Array, Strided
from sotjit.backends.native.heavy.kernel import (
    Closure,
    Kernel,
    ceil_div,
    itemsize,
    kernel,
    staggered,
)
from sotjit.backends.native.heavy.matmul import batch_of, product_of, transposed
from sotjit.backends.native.heavy.microkernels import TILE_ROWS
from sotjit.backends.native.heavy.plan import Plan, Step
from sotjit.backends.native.irbuilder import Pointer, Value

_SCORE_BYTES = 128 << 10
_LEAST_QUERIES = 96  # Keys and values are packed again for each block.
_FLOOR = -64.0  # Paddle's softmax raises the shifted scores to this.


def _scale(f: Kernel) -> Value:
    scale = f["scale"].cast("bitcast", "double")
    return scale if f.element.bits == 64 else scale.cast("fptrunc", "float")


@kernel
def softmax_rows(f: Kernel, masked: bool) -> None:
    (scores, mask), (rows,) = f.pointers(2), f.integers(1)
    scale, keys = _scale(f), f["keys"]
    for i in f.range(0, rows):
        row, top, total = (
            scores + i * f["stride"],
            f.variable(f.wide, -math.inf),
            f.variable(f.wide),
        )
        # Rows are padded to whole vectors, so only the reductions need to mind the tail.
        for j, tail in f.vectors(0, keys):
            score = (row + j).load(f.lanes, tail) * scale
            if masked:
                score += (mask + i * f["mask_stride"] + j).load(f.lanes, tail)
            (row + j).store(score)
            top.set(top.at_least(score if tail is None else tail.select(score, -math.inf)))
        peak = top.reduce(Value.at_least).splat(f.lanes)
        for j, tail in f.vectors(0, keys):
            shifted = (row + j).load(f.lanes) - peak
            floored = f.constant(f.wide, _FLOOR).at_least(shifted)
            hides_nan = f.first_lanes(f["hides_nan"] - j, f.lanes)
            weight = vmath.exp(hides_nan.select(floored, shifted.at_least(_FLOOR)))
            (row + j).store(weight)
            total.set(total + (weight if tail is None else tail.select(weight, 0)))
        factor = (1 / total.reduce(operator.add)).splat(f.lanes)
        for j in f.range(0, keys, f.lanes):
            (row + j).store((row + j).load(f.lanes) * factor)


def _multiply(
    f: Kernel, name: str, *arrays: Pointer, sizes: Sequence[Value], add: Value | int = 0
) -> None:
    """Run a blocked product of (rows, depth, columns). The last array is its scratch."""
    rows, depth, columns = sizes
    f.invoke(f[name], *arrays, arrays[-1], 0, rows, 0, columns, depth, add, 0, 0)


def _rows(f: Kernel, operands: Pointer, names: str, item: Value, first: Value) -> list[Pointer]:
    """Each operand's matrix of one batch item, from the first query of a block on."""
    arrays = zip(names.split(), f.operands(operands, len(names.split())))
    return [x + f.table(f"{name}_starts")[item] + first * f[f"{name}_row"] for name, x in arrays]


@kernel
def attend(f: Kernel) -> None:
    operands, weights, task = f.stage()
    first = task % f["blocks"] * f["block"]
    q, k, v, out, mask = _rows(f, operands, "q k v out mask", task // f["blocks"], first)
    rows, scratch = (f["queries"] - first).at_most(f["block"]), weights + f["block_size"]
    _multiply(f, "scores", q, k, weights, scratch, sizes=(rows, f["depth"], f["keys"]))
    f.invoke(f["softmax"], weights, mask, rows)
    _multiply(f, "mix", weights, v, out, scratch, sizes=(rows, f["keys"], f["width"]))


@kernel
def attend_backward(f: Kernel) -> None:
    operands, weights, task = f.stage()
    slopes, scratch = weights + f["block_size"], weights + 2 * f["block_size"]
    keys, depth, width = f["keys"], f["depth"], f["width"]
    for first in f.range(0, f["queries"], f["block"]):
        q, k, v, dout, dq, dk, dv, mask = _rows(f, operands, "q k v out dq dk dv mask", task, first)
        rows = (f["queries"] - first).at_most(f["block"])
        _multiply(f, "scores", q, k, weights, scratch, sizes=(rows, depth, keys))
        f.invoke(f["softmax"], weights, mask, rows)
        _multiply(f, "to_dv", weights, dout, dv, scratch, sizes=(keys, rows, width), add=first)
        _multiply(f, "to_slopes", dout, v, slopes, scratch, sizes=(rows, width, keys))
        for i in f.range(0, rows):
            weight, slope = weights + i * f["stride"], slopes + i * f["stride"]
            total = f.variable(f.wide)
            for j, tail in f.vectors(0, keys):
                pair = (weight + j).load(f.lanes, tail), (slope + j).load(f.lanes, tail)
                total.set(pair[0].fma(pair[1], total))
            mean = total.reduce(operator.add)
            for j, tail in f.vectors(0, keys):
                centred = (slope + j).load(f.lanes, tail) - mean
                (slope + j).store(centred * (weight + j).load(f.lanes, tail) * _scale(f))
        _multiply(f, "to_dq", slopes, k, dq, scratch, sizes=(rows, keys, depth))
        _multiply(f, "to_dk", slopes, q, dk, scratch, sizes=(keys, rows, depth), add=first)


class _Attention:
    """What the forward and the backward op have in common."""

    def __init__(self, dtype: str, operands: list[Strided], scale: float, mask: Strided | None):
        self.plan = Plan(dtype, [*operands, mask] if mask else operands)
        q, k, _, self.out = operands[:4]
        self.queries, self.keys, self.depth = q.shape[-2], k.shape[-2], k.shape[-1]
        stride = staggered(self.keys, dtype)
        limit = max(_LEAST_QUERIES, _SCORE_BYTES // itemsize(dtype) // self.keys)
        self.block = min(self.queries, gemm.even_blocks(self.queries, limit, TILE_ROWS))
        self.scores = Strided((self.block, self.keys), (stride, 1))
        self.items = math.prod(self.out.shape[:-2])
        self.mask = self._mask() if mask else self.plan.operands[0]
        self.scale_bits = int(np.float64(scale).view(np.int64))
        # Paddle's AVX loop, which takes eight floats at a time, raises a NaN to the floor too.
        uses_avx = dtype == "float32" and "+avx" in machine.FEATURES
        self.softmax = softmax_rows(
            dtype,
            bool(mask),
            keys=self.keys,
            stride=stride,
            scale=self.scale_bits,
            mask_stride=self.mask.layout.strides[-2],
            hides_nan=self.keys // 8 * 8 if uses_avx else 0,
        )

    def _mask(self) -> Array:
        mask = self.plan.operands[-1]
        shape = (*mask.layout.shape[:-1], self.keys)
        rows = mask.view(mask.layout.broadcast(shape))
        rows = self.plan.readable(rows, rows.layout.axes(-1).step == 1, Strided.dense(shape))
        return rows.view(rows.layout.broadcast((*self.out.shape[:-1], self.keys)))

    def output(self, stack: ExitStack, array: Array) -> Array:
        suits, dense = array.layout.axes(-1).step == 1, Strided.dense(array.layout.shape)
        return stack.enter_context(self.plan.writable(array, suits, dense))

    def cut(self, array: Array) -> Strided:
        """The layout of one block of rows."""
        return Strided((self.block, array.layout.shape[-1]), array.layout.strides[-2:])

    def add(
        self, body: Any, arrays: dict[str, Array], tasks: int, **products: Sequence[Strided]
    ) -> None:
        dtype, fields, scratch, cycles = self.plan.dtype, dict[str, Any](), 0, 0.0
        for name, layouts in products.items():
            product = product_of(*layouts)
            fields[name], size = gemm.blocked(dtype, product)
            scratch, cycles = max(scratch, size), cycles + product.cycles(dtype)
        arrays["mask"] = self.mask
        for name, array in arrays.items():
            fields[f"{name}_starts"] = batch_of(array.layout, self.out).offsets()
            by_key = name in ("k", "v", "dk", "dv")
            fields[f"{name}_row"] = 0 if by_key else array.layout.strides[-2]
        stride, blocks = self.scores.strides[0], ceil_div(self.queries, self.block)
        closure: Closure = body(
            dtype,
            **fields,
            softmax=self.softmax,
            queries=self.queries,
            keys=self.keys,
            depth=self.depth,
            width=self.out.shape[-1],
            block=self.block,
            blocks=blocks,
            block_size=self.block * stride,
            stride=stride,
            scale=self.scale_bits,
        )
        team = threads.worth(self.items * blocks * cycles)
        self.plan.add(closure, [*arrays.values()], tasks, team, 2 * self.block * stride + scratch)


def attention(
    dtype: str,
    q: Strided,
    k: Strided,
    v: Strided,
    out: Strided,
    scale: float,
    mask: Strided | None = None,
) -> Step:
    """`out = softmax(scale * q @ k.T + mask) @ v`."""
    op = _Attention(dtype, [q, k, v, out], scale, mask)
    arrays = dict(zip("q k v out".split(), op.plan.operands))
    with ExitStack() as stack:
        arrays["out"] = op.output(stack, arrays["out"])
        op.add(
            attend,
            arrays,
            op.items * ceil_div(op.queries, op.block),
            scores=(op.cut(arrays["q"]), transposed(k), op.scores),
            mix=(op.scores, v, op.cut(arrays["out"])),
        )
    return op.plan.step()


def attention_grad(
    dtype: str,
    q: Strided,
    k: Strided,
    v: Strided,
    dout: Strided,
    dq: Strided,
    dk: Strided,
    dv: Strided,
    scale: float,
    mask: Strided | None = None,
) -> Step:
    """The gradients of `attention`. It computes the scores again rather than keep them."""
    op = _Attention(dtype, [q, k, v, dout, dq, dk, dv], scale, mask)
    arrays = dict(zip("q k v out dq dk dv".split(), op.plan.operands))
    with ExitStack() as stack:
        arrays |= {name: op.output(stack, arrays[name]) for name in ("dq", "dk", "dv")}
        queries, slopes = op.cut(arrays["q"]), op.cut(arrays["out"])
        op.add(
            attend_backward,
            arrays,
            op.items,
            scores=(queries, transposed(k), op.scores),
            to_dv=(transposed(op.scores), slopes, arrays["dv"].layout),
            to_slopes=(slopes, transposed(v), op.scores),
            to_dq=(op.scores, k, op.cut(arrays["dq"])),
            to_dk=(transposed(op.scores), queries, arrays["dk"].layout),
        )
    return op.plan.step()
