"""Reads the protobuf of an old program into variables and ops that refer to each other."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from sotjit.paddle_compat import framework, inference
from sotjit.paddle_compat.inference import program_proto as pb
from sotjit.saved.program import Interface, Spec, Unsupported

DATA_TYPES = {int(old): new for old, new in framework.DATA_TYPES.items()}
_NOT_STORED = pb.VarType.FEED_MINIBATCH, pb.VarType.FETCH_LIST, pb.VarType.RAW
_FIELDS = {
    pb.INT: "i",
    pb.FLOAT: "f",
    pb.STRING: "s",
    pb.BOOLEAN: "b",
    pb.LONG: "l",
    pb.FLOAT64: "float64",
    pb.BLOCK: "block_idx",
}
_LIST_FIELDS = {
    pb.INTS: "ints",
    pb.FLOATS: "floats",
    pb.STRINGS: "strings",
    pb.BOOLEANS: "bools",
    pb.LONGS: "longs",
    pb.FLOAT64S: "float64s",
    pb.BLOCKS: "blocks_idx",
}
_NOTES = "op_callstack op_device op_namescope op_role op_role_var with_quant_attr".split()

# In test mode these ops read that output, and leave it as it is. So it is an input too.
_READ_OUTPUTS = {"fake_channel_wise_quantize_abs_max": ["OutScale"]}


@dataclass(eq=False)
class VarDesc:
    name: str
    spec: Spec | None = None  # Of a dense tensor. It is a hint, as the executor never checks it.
    is_array: bool = False
    is_stored: bool = False  # Whether the weights' files have it.
    is_untrained: bool = False
    writers: list[OpDesc] = field(default_factory=list)


@dataclass(eq=False)
class OpDesc:
    type: str
    inputs: dict[str, list[VarDesc]]  # Only those that are given, as for `outputs`.
    outputs: dict[str, list[VarDesc]]
    attributes: dict[str, Any]  # With the defaults of any that the file lacks.
    block: BlockDesc | None

    @property
    def reads(self) -> list[VarDesc]:
        values = [*self.inputs.values(), *self.attributes.values()]
        lists = (value if isinstance(value, list) else [value] for value in values)
        return [x for items in lists for x in items if isinstance(x, VarDesc)]

    @property
    def writes(self) -> list[VarDesc]:
        """The variables that the op writes.

        For control flow it is empty, as the inner ops write them.
        """
        return [] if self.block else [x for items in self.outputs.values() for x in items]


class BlockDesc(NamedTuple):
    variables: list[VarDesc]
    ops: list[OpDesc]

    def walk(self) -> Iterator[OpDesc]:
        """All ops of the block, including those in nested blocks."""
        for op in self.ops:
            yield op
            if op.block:
                yield from op.block.walk()


class OpProto(NamedTuple):
    """What the installed Paddle knows of an op."""

    inputs: dict[str, bool]  # Whether each is a list.
    defaults: dict[str, Any]  # Of each attribute, or None if it has none.


@functools.cache
def schema_of(op: str) -> OpProto:
    proto = inference.old_op_proto(op)
    if proto is None:
        raise Unsupported(f"it has the op {op}, which this Paddle lacks")
    defaults = inference.old_op_defaults(op)
    return OpProto(
        {each.name: each.duplicable for each in proto.inputs}
        | dict.fromkeys(_READ_OUTPUTS.get(op, ()), False),
        {each.name: defaults.get(each.name) for each in proto.attrs if each.name not in _NOTES},
    )


def parse(data: bytes) -> BlockDesc:
    """Parse an old program into its outermost block.

    Raises `ValueError` if the data is no program.
    """
    try:
        desc = pb.ProgramDesc.FromString(data)
    except DecodeError as error:
        raise ValueError("it cannot be parsed") from error
    if not desc.blocks:
        raise ValueError("it is empty")
    return _block(desc, 0, {})


def interface(data: bytes) -> Interface:
    """The inputs, outputs and weights that an old program declares, even if it is unsupported."""
    block = pb.ProgramDesc.FromString(data).blocks[0]
    scope = {x.name: _variable(x, is_outermost=True) for x in block.vars}

    def ends(kind: str) -> list[tuple[str, Spec | None]]:
        ops = [op for op in block.ops if op.type == kind]
        ops.sort(key=lambda op: next(x.i for x in op.attrs if x.name == "col"))
        names = ((op.outputs if kind == "feed" else op.inputs)[0].arguments[0] for op in ops)
        return [(name, _named(name, scope).spec) for name in names]

    weights = [(x.name, x.spec) for x in scope.values() if x.is_stored]
    return Interface(ends("feed"), ends("fetch"), weights)


def _block(desc: Any, index: int, outer: Mapping[str, VarDesc]) -> BlockDesc:
    # A variable hides one of its name in an outer block, unless it is persistable.
    declared = [x for x in desc.blocks[index].vars if not (x.persistable and x.name in outer)]
    own = {x.name: _variable(x, is_outermost=index == 0) for x in declared}
    scope, ops = {**outer, **own}, []
    for each in desc.blocks[index].ops:
        given = {x.name: _attribute(x, scope) for x in each.attrs if x.name not in _NOTES}
        attributes, inner = schema_of(each.type).defaults | _with_values(given), None
        if (at := attributes.get("sub_block")) is not None:
            if not 0 < at < len(desc.blocks):
                raise ValueError(f"it lacks its block {at}")
            if desc.blocks[at].parent_idx != index:
                raise Unsupported(f"its op {each.type} runs a block that lies elsewhere")
            inner = _block(desc, at, scope)
        inputs, outputs = _arguments(each.inputs, scope), _arguments(each.outputs, scope)
        inputs |= {k: x for k, x in outputs.items() if k in _READ_OUTPUTS.get(each.type, ())}
        ops.append(op := OpDesc(each.type, inputs, outputs, attributes, inner))
        for variable in op.writes:
            variable.writers.append(op)
    return BlockDesc(list(own.values()), ops)


def _variable(desc: Any, is_outermost: bool) -> VarDesc:
    kind, variable = desc.type.type, VarDesc(desc.name)
    variable.is_array = kind == pb.VarType.DENSE_TENSOR_ARRAY
    variable.is_stored = is_outermost and desc.persistable and kind not in _NOT_STORED
    is_buffer = desc.HasField("is_parameter") and not desc.is_parameter
    variable.is_untrained = is_buffer or desc.stop_gradient
    tensor = desc.type.dense_tensor.tensor
    if kind == pb.VarType.DENSE_TENSOR and tensor.data_type in DATA_TYPES:
        shape = tuple(None if n < 0 else n for n in tensor.dims)
        variable.spec = Spec(DATA_TYPES[tensor.data_type].name.lower(), shape)
    return variable


def _arguments(descs: Any, scope: dict[str, VarDesc]) -> dict[str, list[VarDesc]]:
    return {
        x.parameter: [_named(name, scope) for name in x.arguments] for x in descs if x.arguments
    }


def _named(name: str, scope: dict[str, VarDesc]) -> VarDesc:
    """Look up a variable by name, declaring it if the file omits it, as for an unread result."""
    return scope.get(name) or scope.setdefault(name, VarDesc(name))


def _attribute(desc: Any, scope: dict[str, VarDesc]) -> Any:
    if desc.type in _FIELDS:
        return getattr(desc, _FIELDS[desc.type])
    if desc.type in _LIST_FIELDS:
        return list(getattr(desc, _LIST_FIELDS[desc.type]))
    if desc.type == pb.VAR:
        return _named(desc.var_name, scope)
    if desc.type == pb.VARS:
        return [_named(name, scope) for name in desc.vars_name]
    return _scalar(desc.scalar) if desc.type == pb.SCALAR else list(map(_scalar, desc.scalars))


def _scalar(desc: Any) -> bool | int | float | complex:
    if desc.type == pb.Scalar.COMPLEX128:
        return complex(desc.c.r, desc.c.i)
    return {pb.Scalar.BOOLEAN: desc.b, pb.Scalar.LONG: desc.i}.get(desc.type, desc.r)


def _with_values(attributes: dict[str, Any]) -> dict[str, Any]:
    """An op's attributes, with an older typed one such as `fp32_values` also under `values`."""
    typed = [value for name, value in attributes.items() if name.endswith("_values") and value]
    return attributes | {"values": typed[0]} if len(typed) == 1 else attributes
