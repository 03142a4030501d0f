"""Loop-invariant code motion: what is costly, and the same in every turn, is computed once.

    while more:                          if more:
        keys = matmul(features, w)           keys = matmul(features, w)
        h, more = attend(h, keys)            while more:
                                                 h, more = attend(h, keys)

The `if` keeps a loop of no turns from computing anything, or failing. Views, pointwise ops and
constants stay in the loop, where they fuse with their readers. So does what depends on weights
alone, which freezing computes once for all calls.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence, Set

from sotjit.graph.dtypes import ITEM_SIZES
from sotjit.graph.ops import registry
from sotjit.graph.schema import Splits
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
    statements,
)

_COSTLY_SPLITS = Splits.PRODUCT, Splits.REDUCTION, Splits.SOFTMAX
_COSTLY = "bmm conv2d conv2d_transpose conv3d depthwise_conv2d einsum layer_norm".split()
# What is hoisted stays alive for the whole loop, where Paddle frees it within each turn.
_MOST_KEPT_BYTES = 8 << 20
_OPEN_LENGTH = 256  # The guess for an open size, other than that of the batch.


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
            if preheader := _take_preheader(statement, program):
                block[at] = If(statement.condition, [Ops(preheader), statement], [])


def _take_preheader(loop: While, program: Program) -> list[OpCall]:
    """Remove the calls to hoist from a loop. Returns them, with copies of those that they need."""
    invariant = [*_invariant_calls(loop)]
    moved = [*_worth_moving(invariant, program)]
    while _kept_bytes(moved, loop, program) > _MOST_KEPT_BYTES:
        moved.pop()
    for ops in (each for each in loop.body if isinstance(each, Ops)):
        ops.calls = [call for call in ops.calls if call not in moved]
    # The copies that nothing reads are pruned later.
    return [dataclasses.replace(call) for call in invariant] if moved else []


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


def _kept_bytes(moved: Sequence[OpCall], loop: While, program: Program) -> int:
    """About how much memory the results of the `moved` calls take while the loop runs."""
    made: Set[Slot | None] = {slot for call in moved for slot in call.results}
    read = {slot for call in calls_in(loop.body) if call not in moved for slot in call.reads}
    specs = filter(None, (_spec(slot, program) for slot in read & made))
    return sum(
        ITEM_SIZES.get(dtype, 8)
        * math.prod(n or (_OPEN_LENGTH if axis else 1) for axis, n in enumerate(shape))
        for dtype, shape in specs
    )


def _spec(slot: Slot | None, program: Program) -> Spec | None:
    return program.specs[slot.number] if slot else None
