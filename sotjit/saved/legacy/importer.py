"""Turns an old program into a `Program`.

An old program is imperative: its ops read and overwrite named variables, also from inside blocks.
So each variable is one slot, and each op becomes the eager calls of its row in the table:

    elementwise_add(X=a, Y=b, axis=-1) -> Out=a      a = add(a, b)
    while(Condition=c, sub_block=1)                  While(c, the statements of block 1)
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from sotjit.graph.dtypes import DTYPES
from sotjit.graph.ir import leaves, map_leaves
from sotjit.paddle_compat.ops import c_ops
from sotjit.saved import dataflow, tensor_arrays
from sotjit.saved.legacy import converters, descs, lod, rows
from sotjit.saved.legacy.descs import OpDesc, VarDesc
from sotjit.saved.program import Block, If, Move, Program, Slot, Unsupported, While
from sotjit.saved.program_builder import ProgramBuilder

_BRANCHES = "conditional_block", "conditional_block_infer"
_RANDOM = "gaussian_random", "uniform_random"
_ARRAY_READERS = "lod_array_length read_from_array select_input tensor_array_to_tensor".split()


def convert(block: descs.BlockDesc) -> Program:
    importer = _LegacyImporter(block)
    program = importer.program
    inputs, outputs = _ends(block, "feed"), _ends(block, "fetch")
    if not outputs:
        raise Unsupported("it has no outputs")
    _check_random_ops(block, inputs)
    program.inputs = {x.name: importer.slot(x) for x in inputs}
    importer.assigned.update(inputs)
    importer.add_block(block)
    origins = lod.origins(block, outputs)
    program.outputs = [(x.name, importer.output(x, origins.get(x))) for x in outputs]
    needed = dataflow.prune(program)
    for variable in (x for x in block.variables if x.is_stored):
        if not variable.spec:
            raise Unsupported(f"its weight {variable.name!r} is not a dense tensor")
        if importer.slot(variable) not in needed or variable in inputs:
            program.unused[variable.name] = variable.spec
        elif variable in importer.written:
            raise Unsupported(f"it changes its weight {variable.name!r}")
        else:
            program.weights[variable.name] = importer.slot(variable)
            if variable.is_untrained:
                program.untrained.add(variable.name)
    program.sizing = dataflow.find_sizing(program)
    return program


def _ends(block: descs.BlockDesc, kind: str) -> list[VarDesc]:
    """A program's inputs if `kind` is "feed", or its outputs if it is "fetch", in order."""
    ops = sorted((op for op in block.ops if op.type == kind), key=lambda op: op.attributes["col"])
    variables = [x for op in ops for x in (op.writes if kind == "feed" else op.reads)]
    if not all(x.spec for x in variables):
        raise Unsupported("one of its inputs or outputs is not a dense tensor")
    return variables


def _check_random_ops(block: descs.BlockDesc, inputs: list[VarDesc]) -> None:
    """Refuse a program whose random draws Paddle's passes might reorder or fold into constants."""
    if ops := [op for op in block.walk() if op.type in _RANDOM]:
        if len(ops) > 1 or lod.reached(block, inputs, lambda _: True).isdisjoint(ops[0].reads):
            raise Unsupported(f"Paddle's passes decide what its op {ops[0].type} draws")


def require_value(value: Any, name: str) -> None:
    if value is None:
        raise ValueError(f"no op has set the variable {name!r}")


def _constant(variable: VarDesc) -> Any:
    """The number that a variable always holds if one `fill_constant` sets it, or else None."""
    if len(variable.writers) != 1 or variable.is_stored:
        return None
    if (op := variable.writers[0]).type != "fill_constant" or op.reads:
        return None
    shape, value, text, dtype = rows.arguments_of(op)
    if np.prod(shape.value) != 1 or not dtype or dtype.name.lower() not in DTYPES:
        return None
    return np.array(converters.fill_value(value.value, text)).astype(dtype.name.lower()).item()


class _LegacyImporter(ProgramBuilder):
    def __init__(self, outermost: descs.BlockDesc) -> None:
        super().__init__()
        self.slots: dict[VarDesc, Slot] = {}
        self.assigned = {x for x in outermost.variables if x.is_stored}  # On every path to here.
        self.written: set[VarDesc] = set()
        self.withheld: dict[VarDesc, str] = {}  # Results that a row leaves out, and their ops.
        self.writes_ahead = Counter(x for op in outermost.walk() for x in op.writes)
        self.enclosing: list[str] = []  # The ops whose blocks hold the current one.

    def slot(self, variable: VarDesc) -> Slot:
        if variable not in self.slots:
            self.slots[variable] = self.new_slot(variable.spec)
        return self.slots[variable]

    def read(self, variable: VarDesc, may_be_unset: bool = False) -> Slot:
        if variable in self.withheld:
            raise Unsupported(f"it reads a result that {self.withheld[variable]} keeps for itself")
        if variable not in self.assigned and not may_be_unset:
            if not variable.writers:
                raise Unsupported(f"it reads the variable {variable.name!r}, which nothing sets")
            self.plain(require_value, self.slot(variable), variable.name, result=None)
            self.assigned.add(variable)
        return self.slot(variable)

    def write(self, variable: VarDesc) -> Slot:
        self.withheld.pop(variable, None)
        self.assigned.add(variable)
        self.written.add(variable)
        return self.slot(variable)

    def output(self, variable: VarDesc, origin: VarDesc | None) -> Slot:
        """The slot for a program's output: a fresh copy, with the LoD of `origin`."""
        copy = self.call(c_ops.assign, self.read(variable), results=[self.new_slot(variable.spec)])
        if origin:
            self.plain(lod.with_lod_of, self.slot(origin), copy, result=copy)
        return copy

    def add_block(self, block: descs.BlockDesc) -> None:
        for variable in block.variables:
            if variable.is_array:
                self.plain(tensor_arrays.create_array, result=self.write(variable))
        for op in block.ops:
            if op.type == "while" or op.type in _BRANCHES:
                self.add_control_flow(op)
            elif op.type not in ("feed", "fetch"):
                try:
                    self.add_op(op)
                except (ValueError, TypeError, OverflowError) as error:  # Let Paddle judge it.
                    raise Unsupported(f"its op {op.type} has unusual attributes") from error
            self.writes_ahead.subtract(op.writes)

    def add_control_flow(self, op: OpDesc) -> None:
        is_loop = op.type == "while"
        conditions = op.inputs.get("Condition" if is_loop else "Cond", [])
        is_scalar = is_loop or op.attributes["is_scalar_condition"]
        if not (op.block and len(conditions) == 1 and is_scalar):
            raise Unsupported(f"the condition of its op {op.type} is not one boolean")
        condition, assigned = self.read(conditions[0]), self.assigned.copy()
        body: Block = []
        outer, self.block = self.block, body
        self.enclosing.append(op.type)
        self.add_block(op.block)
        self.enclosing.pop()
        self.block, self.assigned = outer, assigned
        self.block.append(While(condition, body) if is_loop else If(condition, body, []))

    def add_op(self, op: OpDesc) -> None:
        row, arguments = rows.row_of(op.type), rows.arguments_of(op)
        if "is_test" in row.arguments and not op.attributes["is_test"]:
            if self.enclosing:  # The pass that sets it does not enter blocks.
                raise Unsupported(f"its op {op.type} is in training mode, inside a block")
            self.program.needs_passes = True
        if op.type == "share_data":
            self.check_unshared(op)
        if op.type == "assign" and (arguments[0].is_array or arguments[0] not in self.assigned):
            source, target = self.read(arguments[0], may_be_unset=True), op.writes[0]
            self.block.append(Move([self.write(target)], [source]))
            self.assigned -= set() if arguments[0] in self.assigned else {target}
            return
        operands = [self.operand(each, op.type == "select_input") for each in arguments]
        self.set_results(op, row)
        if op.type in _ARRAY_READERS or not any(x.is_array for x in op.reads):
            converters.convert(self, row.function, operands)
            if op.type in ("read_from_array", "select_input"):  # What it picks may be unset.
                self.plain(require_value, self.results[0], op.writes[0].name, result=None)
        elif op.type == "slice":
            array, _, starts, ends, _, _ = operands
            if op.writes[0].is_array:
                self.plain(tensor_arrays.slice_array, array, starts, ends, result=self.results[0])
            else:
                self.plain(tensor_arrays.slice_array_dense, array, starts, result=self.results[0])
        else:
            raise Unsupported(f"its op {op.type} takes an array of tensors")

    def check_unshared(self, op: OpDesc) -> None:
        """Refuse an op that makes two variables share memory, if either of them changes.

        A program's slots cannot alias each other.
        """
        (source,), (target,) = op.reads, op.writes
        changes = (
            len(source.writers) > 1 if "while" in self.enclosing else self.writes_ahead[source]
        )
        if changes or len(target.writers) > 1:
            raise Unsupported(f"it changes {source.name!r}, which shares its memory")

    def operand(self, argument: Any, may_be_unset: bool) -> Any:
        if isinstance(argument, rows.Numbers):
            return self.numbers(argument.value)
        return map_leaves(
            lambda x: self.read(x, may_be_unset) if isinstance(x, VarDesc) else x, argument
        )

    def numbers(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(leaves([self.numbers(each) for each in value]))
        if not isinstance(value, VarDesc):
            return value
        number = _constant(value) if value in self.assigned else None
        return self.read(value) if number is None else number

    def set_results(self, op: OpDesc, row: rows.OpRow) -> None:
        for name in op.outputs.keys() - {*row.outputs}:
            # Statistics that an op only updates in training keep their values.
            for variable in {*op.outputs[name]} - {*op.reads}:
                self.written.add(variable)
                self.withheld[variable] = op.type
        self.results = []
        for name in row.outputs:
            self.results += [self.write(x) for x in op.outputs.get(name, ())] or [self.new_slot()]
