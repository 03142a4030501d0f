"""Turns a program of Paddle's IR into a `Program`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
import paddle

from sotjit.graph.dtypes import DTYPES, FLOATS
from sotjit.graph.ir import leaves, map_leaves
from sotjit.paddle_compat.framework import DataType, Place
from sotjit.paddle_compat.ops import c_ops
from sotjit.paddle_compat.pir import inplace_operands
from sotjit.saved import dataflow, op_converters, quantization
from sotjit.saved.program import Block, If, Interface, Move, Program, Slot, Spec, Unsupported, While
from sotjit.saved.program_builder import ProgramBuilder

_SOURCES = ("builtin.parameter", "builtin.constant", "pd_op.data", "pd_op.feed")
_SINKS = ("pd_op.fetch", "builtin.shadow_output", "builtin.set_parameter", "cf.yield")
_CPU = paddle.CPUPlace()
_detach = paddle.Tensor.detach


def fetched(pir: Any) -> list[tuple[str, Any]]:
    """The outputs of a saved program, with their names."""
    ops = [op for op in pir.global_block().ops if op.name() == "pd_op.fetch"]
    ops.sort(key=lambda op: op.attrs()["col"])
    return [(op.attrs()["name"], op.operand_source(0)) for op in ops]


def interface(pir: Any) -> Interface:
    sources = [op for op in pir.global_block().ops if op.name() in _SOURCES]
    sources.sort(key=lambda op: op.attrs().get("col", 0))
    found = Interface([], [(name, _spec(value)) for name, value in fetched(pir)], [])
    for op in sources:
        if (spec := _spec(value := op.result(0))) and _is_dropout_state(value):
            continue
        if _is_weight(op):
            found.weights.append((value.name, spec))
        else:
            found.inputs.append((op.attrs()["name"], spec))
    return found


def _is_weight(source: Any) -> bool:
    return source.name().startswith("builtin.") or source.result(0).persistable


def convert(
    pir: Any,
    outputs: Iterable[tuple[str, Any]],
    inputs: Sequence[Any] | None = None,
    with_gradients: bool = False,
    as_predictor: bool = False,
) -> Program:
    """Convert a PIR program to a `Program` that computes `outputs` from `inputs`.

    By default, those are all that the program feeds. With `as_predictor`, the ops that the passes
    of Paddle's predictor delete do nothing.
    """
    deleted = quantization.deleted_by_predictor(pir) if as_predictor else ()
    importer = _Importer(with_gradients, deleted)
    importer.program.needs_passes = bool(deleted)
    program, block = importer.program, pir.global_block()
    for value in inputs or ():
        program.inputs[value.name] = importer.bind(value)
    unfed = importer.sources(block)
    if inputs is None:
        program.inputs, unfed = unfed, {}
    importer.ops(block)
    # The copies cost nothing inside a graph, and no output then shares memory with anything.
    program.outputs = [(name, importer.copy(value)) for name, value in outputs]
    needed = dataflow.prune(program)
    if missing := [name for name, slot in unfed.items() if slot in needed]:
        raise ValueError(f"the outputs need the input {missing[0]!r}, which is not in feed_list")
    program.sizing = dataflow.find_sizing(program)
    return program


def _spec(value: Any) -> Spec | None:
    if not value.is_dense_tensor_type():
        return None
    return Spec(value.dtype.name.lower(), tuple(None if n < 0 else n for n in value.shape))


class _Importer(ProgramBuilder):
    def __init__(self, with_gradients: bool, deleted: Collection[int]) -> None:
        super().__init__()
        self.with_gradients, self.deleted = with_gradients, deleted
        self.slots: dict[int, Any] = {}  # By each value's hash. A vector has a list of them.
        self.weights: set[Slot] = set()

    def bind(self, value: Any) -> Any:
        """Allocate the slot for a PIR value, or a list of slots if it is a vector of tensors."""
        if value.is_combine():
            found: Any = [self.new_slot() for _ in value.type().as_vec_type().as_list()]
        else:
            found = self.new_slot(_spec(value))
        self.slots[value.hash()] = found
        return found

    def read(self, value: Any) -> Any:
        if not value.initialized():  # An optional operand that is left out.
            return None
        if value.hash() not in self.slots:
            raise ValueError(f"{value} is not a value of this program")
        return self.slots[value.hash()]

    def copy(self, value: Any) -> Slot:
        if not (spec := _spec(value)):
            raise Unsupported("one of its outputs is not a dense tensor")
        return self.call(c_ops.assign, self.read(value), results=[self.new_slot(spec)])

    def sources(self, block: Any) -> dict[str, Slot]:
        """Allocate slots for a block's weights and unbound inputs, and return those inputs."""
        fed = []
        for op in block.ops:
            if op.name() in _SOURCES and (value := op.result(0)).hash() not in self.slots:
                attrs, slot = op.attrs(), self.bind(value)
                if not _spec(value):
                    raise Unsupported("one of its inputs or weights is not a dense tensor")
                if _is_dropout_state(value):
                    continue
                if _is_weight(op):
                    self.program.weights[value.name] = slot
                    if value.stop_gradient:
                        self.program.untrained.add(value.name)
                else:
                    fed.append((attrs.get("col", 0), slot.number, attrs["name"], slot))
        self.weights = set(self.program.weights.values())
        return {name: slot for *_, name, slot in sorted(fed)}

    def ops(self, block: Any) -> list[Slot]:
        """Convert a PIR block's ops, and return the slots that the block yields."""
        yielded = []
        for op in block.ops:
            name = op.name()
            if name == "cf.yield":
                yielded = [self.read(value) for value in op.operands_source()]
            elif name in _STRUCTURE:
                _STRUCTURE[name](self, op, [self.read(value) for value in op.operands_source()])
            elif name in _SOURCES:
                self.stop_gradient(op.result(0))
            elif self.deleted and op.id() in self.deleted:
                self.slots[op.result(0).hash()] = self.copy(op.operand_source(0))
            elif name not in _SINKS:
                self.op(op)
        return yielded

    def nested(self, block: Any, targets: Sequence[Slot]) -> Block:
        """Convert a branch or loop body to a block that moves what it yields into `targets`."""
        outer, self.block = self.block, []
        self.block.append(Move(targets, self.ops(block)))
        inner, self.block = self.block, outer
        return inner

    def op(self, op: Any) -> None:
        dialect, _, name = op.name().partition(".")
        if dialect != "pd_op" or op.num_regions():
            raise Unsupported(f"it has the op {op.name()}")
        name, attrs, sources = name.removesuffix("_"), op.attrs(), op.operands_source()
        if name == "array_pop" and all(value.use_empty() for value in op.results()):
            raise Unsupported("it pops an item that it never reads, which Paddle may not do at all")
        operands = {
            key: self.numbers(value, op_converters.is_attribute(name, key))
            for key, value in zip(op.get_input_names(), sources)
        }
        operands |= {key: _attribute(attrs[key]) for key in op.get_attr_names() if key in attrs}
        written = _written(op)
        self.results = []
        self.gives_lists = any(value.is_combine() for value in op.results())
        for at, (value, private) in enumerate(
            zip(op.results(), op.get_output_intermediate_status())
        ):
            if private and value.initialized() and not value.use_empty():
                raise Unsupported(f"it reads a result that {name} keeps for its gradient")
            if at in written:
                self.slots[value.hash()] = slots = self.read(sources[written[at]])
                if not self.weights.isdisjoint(leaves(slots)):
                    raise Unsupported(f"its op {name} changes a weight")
                self.results += leaves(slots)
            elif not private:
                self.results += leaves(self.bind(value) if value.initialized() else self.new_slot())
        if name in quantization.CALIBRATED and operands["is_test"]:
            if any(value.initialized() and not value.use_empty() for value in op.results()[1:]):
                raise Unsupported(f"it reads a result that {name} sets only in training")
        # Only Paddle's own fake quantization ops pass a gradient straight through.
        needs_gradient = self.with_gradients and name.startswith("fake_")
        if needs_gradient or not quantization.convert(self, name, operands):
            op_converters.convert(self, name, operands)
        if self.with_gradients and not all(x.stop_gradient for x in sources if x.initialized()):
            for value in op.results():
                self.stop_gradient(value)

    def stop_gradient(self, value: Any) -> None:
        """Detach a float value that the program marks `stop_gradient`, if gradients matter."""
        spec = value.initialized() and not value.use_empty() and _spec(value)
        if self.with_gradients and spec and spec.dtype in FLOATS and value.stop_gradient:
            self.slots[value.hash()] = self.call(_detach, self.read(value))

    def numbers(self, value: Any, is_attribute: bool) -> Any:
        """An operand's slots, or the constant that they hold where an op takes numbers."""
        maker: Any = value.get_defining_op() if value.initialized() else None
        name = maker.name() if maker else ""
        if is_attribute and name == "builtin.combine":
            items = (self.numbers(each, True) for each in maker.operands_source())
            return list(leaves(list(items)))
        if is_attribute and name in ("pd_op.full", "pd_op.full_int_array") and _is_fixed(value):
            number, dtype = maker.attrs()["value"], value.dtype.name.lower()
            if name == "pd_op.full_int_array":
                return number
            if dtype in DTYPES and np.prod(maker.attrs()["shape"]) == 1:
                return np.array(number).astype(dtype).item()
        return self.read(value)

    def combine(self, op: Any, operands: list[Any]) -> None:
        self.slots[op.result(0).hash()] = operands

    def split(self, op: Any, operands: list[Any]) -> None:
        self.slots.update((value.hash(), slot) for value, slot in zip(op.results(), operands[0]))

    def item(self, op: Any, operands: list[Any]) -> None:
        self.slots[op.result(0).hash()] = operands[0][op.attrs()["index"]]

    def share(self, op: Any, operands: list[Any]) -> None:
        """Convert an op whose result shares its operand's memory, by giving both the same slot."""
        shared = self.call(_detach, operands[0]) if self.with_gradients else operands[0]
        self.slots[op.result(0).hash()] = shared

    def branch(self, op: Any, operands: list[Any]) -> None:
        results = [self.bind(value) for value in op.results()]
        then, otherwise = (self.nested(block, results) for block in op.blocks())
        self.block.append(If(operands[0], then, otherwise))

    def select(self, op: Any, operands: list[Any]) -> None:
        """Convert the op with which old programs pick the result of one of two branches."""
        if len(operands) != 3:
            raise Unsupported("it selects among more than two branches")
        result = [self.bind(op.result(0))]
        self.block.append(
            If(operands[0], [Move(result, operands[2:])], [Move(result, operands[1:2])])
        )

    def loop(self, op: Any, operands: list[Any]) -> None:
        (body,) = op.blocks()
        carried = [self.new_slot(), *(self.bind(value) for value in body.args())]
        self.block.append(Move(carried, operands))
        self.block.append(While(carried[0], self.nested(body, carried)))
        self.slots.update((value.hash(), slot) for value, slot in zip(op.results(), carried[1:]))


_STRUCTURE: dict[str, Callable[[_Importer, Any, list[Any]], None]] = {
    "builtin.combine": _Importer.combine,
    "builtin.split": _Importer.split,
    "builtin.slice": _Importer.item,
    "pd_op.share_data_": _Importer.share,
    "pd_op.if": _Importer.branch,
    "pd_op.select_input": _Importer.select,
    "pd_op.while": _Importer.loop,
}


def _is_dropout_state(value: Any) -> bool:
    """Whether a value is an RNN's dropout state: a declared weight that no file holds."""
    is_bytes = value.dtype == DataType.UINT8 and not value.persistable
    return is_bytes and {op.name() for op in value.all_used_ops()} == {"pd_op.rnn"}


def _attribute(value: Any) -> Any:
    return map_leaves(lambda leaf: _CPU if isinstance(leaf, Place) else leaf, value)


def _written(op: Any) -> dict[int, int]:
    """Maps the index of each in-place result of an op to its operand's index."""
    if not op.name().endswith("_") or op.name() == "pd_op.batch_norm_":  # It does so by itself.
        return {}
    return inplace_operands(op)


def _is_fixed(value: Any) -> bool:
    users = value.all_used_ops()
    return not any(
        op.operand_source(k).is_same(value) for op in users for k in _written(op).values()
    )
