"""Replaces each non-maximum suppression by its padded twin, which is native, and a cut.

The cut is a statement of its own, which the register machine can run for any number of rows, even
none. `graph/ops/suppression.py` has the twins.
"""

from __future__ import annotations

from sotjit.graph.ops.suppression import TWINS, first_rows
from sotjit.saved import dataflow
from sotjit.saved.program import Block, If, OpCall, Ops, Program, While, calls_in
from sotjit.saved.program_builder import ProgramBuilder


def pad_suppressions(program: Program) -> Program:
    """Rewrite the program, and return it."""
    if any(_has_twin(call, program) for call in calls_in(program.body)):
        _pad_in(program.body, program)
        dataflow.prune(program)
    return program


def _has_twin(call: OpCall, program: Program) -> bool:
    """Polygons, which have more than four coordinates, are left to Paddle."""
    if call.name not in TWINS:
        return False
    boxes = program.specs[call.reads[0].number]
    return not (boxes and boxes.shape) or boxes.shape[-1] in (4, None)


def _pad_in(block: Block, program: Program) -> None:
    writer = ProgramBuilder(program, [])
    for statement in block:
        if isinstance(statement, If):
            _pad_in(statement.then, program)
            _pad_in(statement.otherwise, program)
        elif isinstance(statement, While):
            _pad_in(statement.body, program)
        if not isinstance(statement, Ops):
            writer.block.append(statement)
            continue
        for call in statement.calls:
            if _has_twin(call, program):
                _write_padded(call, writer)
            else:
                writer.append(call)
    block[:] = writer.block


def _write_padded(call: OpCall, writer: ProgramBuilder) -> None:
    twin = TWINS[call.name]
    room, total = [writer.new_slot() for _ in range(twin.padded)], writer.new_slot()
    writer.append(OpCall(twin.function, call.args, (*room, *call.results[twin.padded :], total)))
    for padded, result in zip(room, call.results):
        if result:
            writer.plain(first_rows, padded, total, result=result)
