"""Matches an old op against its row in `table.py`, and refuses what the row does not cover."""

from __future__ import annotations

import ast
import functools
from typing import Any, NamedTuple

import paddle

from sotjit.graph.ir import leaves
from sotjit.saved.legacy import table
from sotjit.saved.legacy.descs import DATA_TYPES, OpDesc, VarDesc, schema_of
from sotjit.saved.program import Unsupported

_CONSTANTS = {"None": None, "True": True, "False": False, "CPU": paddle.CPUPlace()}


class OpRow(NamedTuple):
    function: str
    arguments: list[str]
    outputs: list[str]
    covered: set[str]  # The inputs and attributes that it reads or ignores.


class Numbers(NamedTuple):
    """An argument whose variables stand for numbers, so that constants can take their place."""

    value: Any


@functools.cache
def row_of(op: str) -> OpRow:
    if op not in table.ROWS:
        raise Unsupported(f"it has the old op {op}")
    text, _, ignored = table.ROWS[op].partition("~")
    call, _, outputs = text.partition("->")
    function, *arguments = call.split()
    named = {name for word in arguments for name in word.lstrip("!#").split("=")[0].split("|")}
    return OpRow(function, arguments, outputs.split() or ["Out"], named | {*ignored.split()})


def arguments_of(op: OpDesc) -> list[Any]:
    """The arguments for an old op's converter, as its row in the table lists them.

    Tensors are given as `VarDesc`s.
    """
    row, defaults = row_of(op.type), schema_of(op.type).defaults
    if unread := op.inputs.keys() - row.covered:
        raise Unsupported(f"its op {op.type} has the input {min(unread)}")
    # An attribute that is in neither table is one that this Paddle's kernels no longer read.
    for name in sorted(op.attributes.keys() - row.covered):
        if name in table.INERT or name in defaults:
            _require(op.attributes[name] in table.INERT.get(name, [defaults.get(name)]), op, name)
    return [_argument(op, word) for word in row.arguments]


def _require(holds: bool, op: OpDesc, name: str) -> None:
    if not holds:
        value = op.attributes[name]
        shown = "a tensor" if _has_variables(value) else repr(value)
        raise Unsupported(f"its op {op.type} has {shown} for the attribute {name}")


def _has_variables(value: Any) -> bool:
    return any(isinstance(leaf, VarDesc) for leaf in leaves(value))


def _argument(op: OpDesc, word: str) -> Any:
    schema = schema_of(op.type)
    if word.startswith("!"):
        if word[1:] not in op.inputs:
            raise Unsupported(f"its op {op.type} lacks the input {word[1:]}")
        return _argument(op, word[1:])
    if "|" in word or word.startswith("#"):
        *inputs, last = word.lstrip("#").split("|")
        given = next((name for name in inputs if name in op.inputs), None)
        return Numbers(_argument(op, given) if given else _attribute(op, last))
    if word in schema.inputs:
        variables = op.inputs.get(word)
        if variables and len(variables) > 1 and not schema.inputs[word]:
            raise Unsupported(f"its op {op.type} has several tensors for the input {word}")
        return variables if schema.inputs[word] or not variables else variables[0]
    name, _, layout = word.partition("=")
    if word in _CONSTANTS or not name.isidentifier():
        return _CONSTANTS[word] if word in _CONSTANTS else ast.literal_eval(word)
    if name not in schema.defaults:
        raise Unsupported(f"its op {op.type} has no {name} in this version of Paddle")
    if layout and op.attributes[name] == "AnyLayout":
        return layout
    _require(not _has_variables(op.attributes[name]), op, name)
    return name == "is_test" or _attribute(op, name)


def _attribute(op: OpDesc, name: str) -> Any:
    if (value := op.attributes.get(name)) is None:
        raise Unsupported(f"its op {op.type} lacks the attribute {name}")
    if name in table.CHOICES:
        _require(value in table.CHOICES[name], op, name)
    if name.endswith("dtype"):
        _require(value < 0 or value in DATA_TYPES, op, name)
        return DATA_TYPES.get(value)
    return value
