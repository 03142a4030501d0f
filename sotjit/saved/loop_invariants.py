"""Loop-invariant code motion: what is costly, and the same in every turn, is computed once.

    while more:                          if more:
        keys = matmul(features, w)           if 4 * numel(matmul(features, w)) <= limit:
        h, more = attend(h, keys)                keys = matmul(features, w)
                                                 while more:
                                                     h, more = attend(h, keys)
                                             else:
                                                 the loop as it was

The first `if` keeps a loop of no turns from computing anything, or failing. The second bounds the
memory that is held, by this call's sizes. It needs only shapes, so its product is never computed.

Views, pointwise ops and constants stay in the loop, where they fuse with their readers. So does
what depends on weights alone, which freezing computes once for all calls.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterator, Sequence

import paddle

from sotjit.graph.dtypes import ITEM_SIZES
from sotjit.graph.ops import registry
from sotjit.graph.schema import Splits
from sotjit.paddle_compat.ops import c_ops
from sotjit.saved import dataflow
from sotjit.saved.program import (
    Block,
    If,
    OpCall,
    Ops,
    Program,
    Slot,
    Spec,
    While,
    assignments_in,
    calls_in,
    copied,
    statements,
)
from sotjit.saved.program_builder import ProgramBuilder

_COSTLY_SPLITS = Splits.PRODUCT, Splits.REDUCTION, Splits.SOFTMAX
_COSTLY = "bmm conv2d conv2d_transpose conv3d depthwise_conv2d einsum layer_norm".split()
# What is hoisted stays alive for the whole loop, where Paddle frees it within each turn.
_MOST_KEPT_BYTES = 8 << 20
_OPEN_LENGTH = 256  # The guess for an open size, other than the batch's, to choose what to hoist.
_CPU = paddle.CPUPlace()


def hoist(program: Program) -> Program:
    """Move the invariant calls out of all the program's loops, and return it."""
    if any(isinstance(each, While) for each in statements(program.body)):
        _hoist_in(program.body, program)
        dataflow.prune(program)
    return program


def _hoist_in(block: Block, program: Program) -> None:
    for at, statement in enumerate(block):
        if isinstance(statement, If):
            _hoist_in(statement.then, program)
            _hoist_in(statement.otherwise, program)
        elif isinstance(statement, While):
            _hoist_in(statement.body, program)
            if versions := _versions(statement, program):
                block[at] = If(statement.condition, versions, [])


def _versions(loop: While, program: Program) -> Block:
    """The statements that run a loop with or without hoisting. Empty if nothing is hoisted."""
    invariant = [*_invariant_calls(loop)]
    moved = [*_worth_moving(invariant, program)]
    while sum(_likely_bytes(x, program) for x in _kept(moved, loop)) > _MOST_KEPT_BYTES:
        moved.pop()
    if not (kept := _kept(moved, loop)):
        return []
    # Of these copies of all invariant calls, those that nothing reads are pruned later.
    measuring, preheader, original = (
        copied([Ops(invariant)]),
        copied([Ops(invariant)]),
        copied([loop]),
    )
    for ops in (each for each in loop.body if isinstance(each, Ops)):
        ops.calls = [call for call in ops.calls if call not in moved]
    fits = _add_test_of_bytes(kept, ProgramBuilder(program, measuring))
    return [*measuring, If(fits, [*preheader, loop], original)]


def _add_test_of_bytes(kept: Sequence[Slot], w: ProgramBuilder) -> Slot:
    """Add the calls that tell whether the tensors may be held for a whole loop."""

    def bytes_of(slot: Slot) -> Slot:
        item_size = float(_item_size(_spec(slot, w.program)))
        return w.call(c_ops.scale, w.call(c_ops.numel, slot), item_size, 0.0, True)

    total = functools.reduce(functools.partial(w.call, c_ops.add), map(bytes_of, kept))
    limit = w.call(c_ops.full, [], _MOST_KEPT_BYTES, paddle.int64, _CPU)
    return w.call(c_ops.less_equal, total, limit)


def _invariant_calls(loop: While) -> Iterator[OpCall]:
    """The calls that run in every turn, always with the same operands and results."""
    counts = collections.Counter(assignments_in(loop.body))
    changing = set(counts)
    for call in calls_in([each for each in loop.body if isinstance(each, Ops)]):
        schema, results = registry.schema_of(call.name), [*filter(None, call.results)]
        is_pure = schema.rule and not (schema.random or schema.sized_by_data)
        is_only = all(counts[slot] == 1 and slot not in loop.live for slot in results)
        if is_pure and is_only and changing.isdisjoint(call.reads):
            changing.difference_update(results)
            yield call


def _worth_moving(calls: Sequence[OpCall], program: Program) -> Iterator[OpCall]:
    """The costly calls on data, and the pointwise ones that finish their results, as a bias."""
    constant: set[Slot | None] = {*program.weights.values()}
    moved: set[Slot | None] = set()
    for call in calls:
        schema, spec = registry.schema_of(call.name), _spec(call.results[0], program)
        finishes = schema.splits is Splits.POINTWISE and any(
            slot in moved and _spec(slot, program) == spec for slot in call.reads
        )
        if schema.reads_shape_only or constant.issuperset(call.reads):
            constant.update(call.results)
        elif finishes or schema.splits in _COSTLY_SPLITS or call.name in _COSTLY:
            moved.update(call.results)
            yield call


def _kept(moved: Sequence[OpCall], loop: While) -> list[Slot]:
    """The results of the `moved` calls that stay alive while the loop runs."""
    read = {slot for call in calls_in(loop.body) if call not in moved for slot in call.reads}
    return [slot for call in moved for slot in call.results if slot and slot in read]


def _likely_bytes(slot: Slot, program: Program) -> int:
    spec = _spec(slot, program)
    lengths = (n or (_OPEN_LENGTH if k else 1) for k, n in enumerate(spec.shape if spec else ()))
    return _item_size(spec) * math.prod(lengths)


def _item_size(spec: Spec | None) -> int:
    return ITEM_SIZES.get(spec.dtype, 8) if spec else 4


def _spec(slot: Slot | None, program: Program) -> Spec | None:
    return program.specs[slot.number] if slot else None
