"""Fused attention and its gradients, which never store the whole matrix of scores.

A task takes one block of queries, small enough that its scores stay in the cache:

    scores = q[block] @ k.T        a GEMM into the thread's scratch
    scores = softmax(scores)       in place, row by row
    out[block] = scores @ v        a second GEMM

The backward pass computes each block's scores again. Keys at the end that the mask hides from a
whole block, as a causal mask does, are left out of both GEMMs.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from sotjit.backends.native.executable.descriptors import Address
from sotjit.backends.native.executable.planning import (
    all_of,
    at_most,
    ceil_div,
    equal,
    even_blocks,
    largest,
    round_up,
    smallest,
)
from sotjit.backends.native.kernels import gemm
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided
from sotjit.backends.native.kernels.attention_scores import (
    FLOOR,
    score_scale,
    softmax,
    softmax_fields,
    spread_mask,
)
from sotjit.backends.native.kernels.batched_matrices import matrices_of, places_of
from sotjit.backends.native.kernels.decoding import KeyValueCache, add_decoding
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.matmul import gemm_of, readable_rows, transposed, writable_rows
from sotjit.backends.native.kernels.microkernels import table
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan, select_launch
from sotjit.backends.native.kernels.registry import implements
from sotjit.backends.native.llvm.irbuilder import INT, Pointer, Register
from sotjit.graph.sizes import Size, hint
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Attention, CachedAttention
from sotjit.prims.passes.cached_attention import may_decode

_LEAST_QUERIES = 96  # Keys and values are packed again for each block.
_BY_KEY = (False, True, True, False, False, True, True)  # Of q, k, v, out, dq, dk and dv.
_HARMLESS = 2.0**32  # Values up to this are nothing once they are weighted with exp(FLOOR).
_WORTH_SKIPPING = 16  # Queries. For fewer, testing the keys costs as much as using them.


def _multiply(
    f: KernelBuilder,
    name: str,
    *arrays: Pointer,
    sizes: Sequence[Register],
    add: Register | int = 0,
) -> None:
    """Write a call of the GEMM in the field `name`. `arrays` are its a, b, c and scratch.

    `sizes` are its rows, depth and columns. It adds to c if `add` is not 0.
    """
    rows, depth, columns = sizes
    f.invoke(f[name], *arrays, arrays[-1], 0, rows, 0, columns, depth, add, 0, 0)


def _blocks(
    f: KernelBuilder,
    operands: Pointer,
    unmasked: int,
    masked: bool,
    item: Register,
    first: Register,
) -> list[Pointer]:
    """Pointers to each operand's matrix for one batch item.

    Those with a row for each query start at the query `first`.
    """
    matrices = matrices_of(f, operands, unmasked + masked, item)
    by_key = *_BY_KEY[:unmasked], False
    return [x.start if is_whole else x.row(first) for x, is_whole in zip(matrices, by_key)]


def _largest(
    f: KernelBuilder,
    matrix: Pointer,
    rows: Register,
    stride: Register,
    columns: Register,
    signed: bool,
) -> Register:
    """Write code for a matrix's largest element, or largest magnitude unless `signed`.

    NaN counts as infinite.
    """
    top = f.variable(f.vector_type, -math.inf)
    for i in f.range(0, rows):
        for j, tail in f.vector_range(0, columns):
            x = (matrix + i * stride + j).load(f.lanes, tail)
            x = x.differs(x).select(math.inf, x if signed else abs(x))
            top.set(top.at_least(x if tail is None else tail.select(x, -math.inf)))
    return top.reduce(Register.at_least)


def _visible_keys(
    f: KernelBuilder, q: Pointer, k: Pointer, v: Pointer, mask: Pointer, rows: Register
) -> Register:
    """Write code that counts the keys that a block of queries needs.

    Panels of keys are dropped from the end while the mask is so negative there that no score could
    give them any weight.
    """
    keys, mask_stride = f.variable(INT, f["keys"]), f["mask_stride"]
    nr = table.select(f.vectors.target, f.vectors.dtype).nr
    with f.when(f["may_skip"].differs(0) & (mask[keys - 1] < FLOOR)):
        least, one = f.variable(f.element, math.inf), f.constant(INT, 1)
        for i in f.range(0, rows):
            least.set(
                least.at_most(
                    _largest(f, mask + i * mask_stride, one, mask_stride, keys, signed=True)
                )
            )
        score = abs(score_scale(f)) * f["depth"].cast("sitofp", f.element.element)
        score *= _largest(f, q, rows, f["q_stride"], f["depth"], signed=False)
        score *= _largest(f, k, keys, f["k_stride"], f["depth"], signed=False)
        is_harmless = _largest(f, v, keys, f["v_stride"], f["width"], signed=False) < _HARMLESS
        limit = is_harmless.select(least - 2 * score + FLOOR, math.nan)

        def last_panel() -> Register:
            return (keys - 1) // nr * nr

        def is_hidden() -> Register:
            top = _largest(
                f, mask + last_panel(), rows, mask_stride, keys - last_panel(), signed=True
            )
            return (keys > nr) & (top < limit)

        with f.repeat(is_hidden):
            keys.set(last_panel())
    return keys.get()


@kernel
def attend(f: KernelBuilder, masked: bool) -> None:
    """The task of the forward pass: the result for one block of queries of one batch item."""
    operands, weights, task = f.stage()
    first = task % f["blocks"] * f["block"]
    q, k, v, out, *masks = _blocks(f, operands, 4, masked, task // f["blocks"], first)
    rows, scratch = (f["queries"] - first).at_most(f["block"]), weights + f["block_size"]
    keys = _visible_keys(f, q, k, v, masks[0], rows) if masked else f["keys"]
    _multiply(f, "scores", q, k, weights, scratch, sizes=(rows, f["depth"], keys))
    softmax(f, weights, rows, keys, masks)
    _multiply(f, "mix", weights, v, out, scratch, sizes=(rows, keys, f["width"]))


@kernel
def attend_backward(f: KernelBuilder, masked: bool) -> None:
    """The task of the backward pass: the gradients of q, k and v for one batch item."""
    operands, weights, task = f.stage()
    score_grads, scratch = weights + f["block_size"], weights + 2 * f["block_size"]
    keys, depth, width = f["keys"], f["depth"], f["width"]
    for first in f.range(0, f["queries"], f["block"]):
        q, k, v, dout, dq, dk, dv, *masks = _blocks(f, operands, 7, masked, task, first)
        rows = (f["queries"] - first).at_most(f["block"])
        _multiply(f, "scores", q, k, weights, scratch, sizes=(rows, depth, keys))
        softmax(f, weights, rows, keys, masks)
        _multiply(f, "to_dv", weights, dout, dv, scratch, sizes=(keys, rows, width), add=first)
        _multiply(f, "to_score_grads", dout, v, score_grads, scratch, sizes=(rows, width, keys))
        for i in f.range(0, rows):
            weight, grad = weights + i * f["stride"], score_grads + i * f["stride"]
            total = f.variable(f.vector_type)
            for j, tail in f.vector_range(0, keys):
                pair = (weight + j).load(f.lanes, tail), (grad + j).load(f.lanes, tail)
                total.set(pair[0].fma(pair[1], total))
            mean = total.reduce(operator.add)
            for j, tail in f.vector_range(0, keys):
                centred = (grad + j).load(f.lanes, tail) - mean
                (grad + j).store(centred * (weight + j).load(f.lanes, tail) * score_scale(f))
        _multiply(f, "to_dq", score_grads, k, dq, scratch, sizes=(rows, keys, depth))
        _multiply(f, "to_dk", score_grads, q, dk, scratch, sizes=(keys, rows, depth), add=first)


def _resized(layout: Strided, rows: Size) -> Strided:
    """The layout of one matrix of a batch, with `rows` rows in place of its own number."""
    return Strided((rows, layout.shape[-1]), layout.strides[-2:])


def _products(
    vectors: Vectors,
    scores: Strided,
    q: Strided,
    k: Strided,
    v: Strided,
    out: Strided,
    *grads: Strided,
) -> tuple[dict[str, Address], Size, Size]:
    """Plan one query block's GEMMs. Returns their closures by name, their scratch and cycles."""
    layouts = {"scores": (q, transposed(k), scores)}
    if grads:
        dq, dk, dv = grads
        layouts["to_dv"] = transposed(scores), out, dv
        layouts["to_score_grads"] = out, transposed(v), scores
        layouts["to_dq"] = scores, k, dq
        layouts["to_dk"] = transposed(scores), q, dk
    else:
        layouts["mix"] = scores, v, out
    products = [gemm_of(*operands) for operands in layouts.values()]
    closures, scratch = zip(*(gemm.blocked(vectors, product) for product in products))
    return dict(zip(layouts, closures)), largest(*scratch), sum(x.cycles(vectors) for x in products)


def _add_stage(
    plan: StagePlan, arrays: Sequence[ArrayRef], attrs: Attention, mask: ArrayRef | None
) -> None:
    """Add the stage of attention or of its gradient to the plan.

    `arrays` are q, k, v and the result. For the gradient they are q, k, v, dout, dq, dk and dv.
    """
    vectors, backward, k, out = plan.vectors, len(arrays) > 4, arrays[1].layout, arrays[3].layout
    queries, keys, items = out.shape[-2], k.shape[-2], math.prod(out.shape[:-2])
    room = round_up(keys, 64)
    limit = largest(
        _LEAST_QUERIES, vectors.tuning.attention_score_bytes // vectors.itemsize // room
    )
    block = smallest(
        queries, even_blocks(queries, limit, table.select(vectors.target, vectors.dtype).mr)
    )
    stride = vectors.padded_stride(room)
    matrices = (_resized(x.layout, keys if own else block) for x, own in zip(arrays, _BY_KEY))
    products, scratch, cycles = _products(vectors, Strided((block, keys), (stride, 1)), *matrices)
    mask = mask and spread_mask(plan, mask, (*out.shape[:-1], keys))
    arrays = [*arrays, mask] if mask else arrays
    blocks, read = ceil_div(queries, block), [x.layout.strides for x in arrays[:3]]
    is_row_major = all(strides[-1] == 1 for strides in read)
    body = (attend_backward if backward else attend)(
        vectors,
        mask is not None,
        **products,
        places=places_of(arrays, out),
        queries=queries,
        keys=keys,
        depth=k.shape[-1],
        width=out.shape[-1],
        block=block,
        blocks=blocks,
        block_size=block * stride,
        **softmax_fields(vectors, attrs, keys, stride, mask),
        may_skip=all_of(is_row_major, at_most(_WORTH_SKIPPING, queries)),
        **{f"{name}_stride": strides[-2] for name, strides in zip("qkv", read)},
    )
    tasks, num_threads = (
        items if backward else items * blocks,
        plan.num_threads(items * blocks * cycles),
    )
    plan.add(body, arrays, tasks, num_threads, (1 + backward) * block * stride + scratch)


@implements(prims.ATTENTION, result_like=0)  # Then the heads join again without a copy.
def attention(
    vectors: Vectors,
    q: Strided,
    k: Strided,
    v: Strided,
    out: Strided,
    mask: Strided | None = None,
    *,
    attrs: Attention,
) -> PlannedLaunch:
    """Plan `out = softmax(scale * q @ k.T + mask) @ v`."""

    def planned(decodes: bool, _: bool) -> PlannedLaunch:
        plan = StagePlan(vectors, [q, k, v, out, mask] if mask else [q, k, v, out])
        queries, keys, values, result, *masks = plan.operands
        caches = KeyValueCache(keys), KeyValueCache(values)
        return _forward(plan, queries, caches, result, masks, attrs, decodes)

    is_likely = hint(q.shape[-2]) == 1 and k.strides[-1] == v.strides[-1] == 1
    decodes = all_of(is_likely and may_decode(q.shape, v.shape), equal(q.shape[-2], 1))
    return select_launch(decodes, partial(planned, True), partial(planned, False))


@implements(prims.CACHED_ATTENTION, result_like=0)
def cached_attention(vectors: Vectors, *layouts: Strided, attrs: CachedAttention) -> PlannedLaunch:
    """Plan `attention` to caches and their new parts, and the caches with those appended."""

    def planned(decodes: bool, _: bool) -> PlannedLaunch:
        plan, axis, caches = StagePlan(vectors, layouts), attrs.length_axis, []
        q, old_k, old_v, new_k, new_v, out, k, v, *masks = plan.operands
        for like, old, new, grown in (q, old_k, new_k, k), (out, old_v, new_v, v):
            if decodes:
                parts = [readable_rows(plan, old), readable_rows(plan, new), grown]
            else:  # The general kernel reads one whole cache.
                parts = [grown]
                for start, part in (0, old), (old.layout.shape[axis], new):
                    plan.copy(part, grown.part(axis, start, part.layout.shape[axis]))
            caches.append(KeyValueCache(*(_by_head(x, like, attrs) for x in parts)))
        return _forward(plan, q, caches, out, masks, attrs.scores, decodes)

    decodes = equal(layouts[0].shape[-2], 1)
    return select_launch(decodes, partial(planned, True), partial(planned, False))


def _by_head(cache: ArrayRef, like: ArrayRef, attrs: CachedAttention) -> ArrayRef:
    """A cache as attention sees it, which has the batch and the columns of `like`."""
    (shape, strides), (*batch, _, width) = cache.layout, like.layout.shape
    steps = (0 if axis is None else strides[axis] * step for axis, step in attrs.axes)
    return cache.view(Strided((*batch, shape[attrs.length_axis], width), tuple(steps)))


def _forward(
    plan: StagePlan,
    q: ArrayRef,
    caches: Sequence[KeyValueCache],
    out: ArrayRef,
    masks: Sequence[ArrayRef],
    attrs: Attention,
    decodes: bool,
) -> PlannedLaunch:
    mask = masks[0] if masks else None
    with writable_rows(plan, out) as target:
        if decodes:
            add_decoding(plan, q, caches, target, attrs, mask)
        else:
            _add_stage(plan, [q, *(x.old for x in caches), target], attrs, mask)
    return plan.finish()


@implements(prims.ATTENTION_GRAD, result_like=0)
def attention_grad(
    vectors: Vectors,
    q: Strided,
    k: Strided,
    v: Strided,
    dout: Strided,
    dq: Strided,
    dk: Strided,
    dv: Strided,
    mask: Strided | None = None,
    *,
    attrs: Attention,
) -> PlannedLaunch:
    """Plan the gradients of `attention` for q, k and v, given `dout`, that of its result."""
    plan = StagePlan(vectors, [q, k, v, dout, dq, dk, dv, *([mask] if mask else [])])
    with ExitStack() as stack:
        grads = [stack.enter_context(writable_rows(plan, grad)) for grad in plan.operands[4:7]]
        _add_stage(plan, plan.operands[:4] + grads, attrs, plan.operands[-1] if mask else None)
    return plan.finish()
