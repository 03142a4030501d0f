"""Handlers for the instructions that build, subscript and unpack containers."""

from __future__ import annotations

import itertools

from sotjit.interpreter.eval_loop import Interpreter
from sotjit.interpreter.frame import Frame
from sotjit.opcodes.registry import handles
from sotjit.semantics.python import mappings, operators, sequences
from sotjit.semantics.python.iteration import iterate
from sotjit.values.containers import Mapping, Sequence
from sotjit.values.sets import Set


@handles("BUILD_TUPLE")
def build_tuple(t: Interpreter, frame: Frame, count: int) -> None:
    frame.push(Sequence(t.heap, tuple, frame.pop_many(count)))


@handles("BUILD_LIST")
def build_list(t: Interpreter, frame: Frame, count: int) -> None:
    frame.push(Sequence(t.heap, list, frame.pop_many(count)))


@handles("BUILD_SET")
def build_set(t: Interpreter, frame: Frame, count: int) -> None:
    result = Set(t.heap)
    for item in frame.pop_many(count):
        result.change("add", item)
    frame.push(result)


@handles("BUILD_MAP")
def build_map(t: Interpreter, frame: Frame, count: int) -> None:
    items, result = frame.pop_many(2 * count), Mapping(t.heap)
    for key, value in zip(items[::2], items[1::2]):
        result.store(key, value)
    frame.push(result)


@handles("BUILD_CONST_KEY_MAP")
def build_const_key_map(t: Interpreter, frame: Frame, count: int) -> None:
    keys = frame.pop().python()
    frame.push(t.heap.mapping(dict(zip(keys, frame.pop_many(count)))))


@handles("BUILD_SLICE")
def build_slice(t: Interpreter, frame: Frame, count: int) -> None:
    frame.push(operators.make_slice(t, *frame.pop_many(count)))


@handles("LIST_APPEND")
def list_append(t: Interpreter, frame: Frame, depth: int) -> None:
    item = frame.pop()
    frame.stack[-depth].append(item)


@handles("LIST_EXTEND")
def list_extend(t: Interpreter, frame: Frame, depth: int) -> None:
    items = frame.pop()
    sequences.extend(t, frame.stack[-depth], items)


@handles("LIST_TO_TUPLE")
def list_to_tuple(t: Interpreter, frame: Frame, _: None) -> None:
    frame.push(Sequence(t.heap, tuple, frame.pop().items))


@handles("SET_ADD")
def set_add(t: Interpreter, frame: Frame, depth: int) -> None:
    item = frame.pop()
    frame.stack[-depth].change("add", item)


@handles("SET_UPDATE")
def set_update(t: Interpreter, frame: Frame, depth: int) -> None:
    items = frame.pop()
    mappings.add_all(t, frame.stack[-depth], items)


@handles("MAP_ADD")
def map_add(t: Interpreter, frame: Frame, depth: int) -> None:
    key, value = frame.pop_many(2)
    frame.stack[-depth].store(key, value)


@handles("DICT_UPDATE")
def dict_update(t: Interpreter, frame: Frame, depth: int, unique: bool = False) -> None:
    entries = mappings.pairs(t, frame.pop(), only_mappings=True)
    result = frame.stack[-depth]
    for key, value in entries:
        if unique and result.get(key.key()):
            raise t.error(TypeError)
        result.store(key, value)


@handles("DICT_MERGE")
def dict_merge(t: Interpreter, frame: Frame, depth: int) -> None:
    dict_update(t, frame, depth, unique=True)


@handles("BINARY_SUBSCR")
def subscript(t: Interpreter, frame: Frame, _: None) -> None:
    frame.push(operators.get_item(t, *frame.pop_many(2)))


@handles("STORE_SUBSCR")
def store_subscript(t: Interpreter, frame: Frame, _: None) -> None:
    value, container, key = frame.pop_many(3)
    operators.set_item(t, container, key, value)


@handles("DELETE_SUBSCR")
def delete_subscript(t: Interpreter, frame: Frame, _: None) -> None:
    operators.delete_item(t, *frame.pop_many(2))


@handles("UNPACK_SEQUENCE")
def unpack_sequence(t: Interpreter, frame: Frame, count: int) -> None:
    items = list(itertools.islice(iterate(t, frame.pop()), count + 1))
    if len(items) != count:
        raise t.error(ValueError)
    frame.stack += reversed(items)


@handles("UNPACK_EX")
def unpack_starred(t: Interpreter, frame: Frame, counts: int) -> None:
    items = list(iterate(t, frame.pop()))
    start, stop = counts & 0xFF, len(items) - (counts >> 8)
    if stop < start:
        raise t.error(ValueError)
    items[start:stop] = [Sequence(t.heap, list, items[start:stop])]
    frame.stack += reversed(items)
