"""Reads an op's parameters from the annotations of its shape rule.

A tensor is `Meta`, or `KnownTensor` if its data decides a size. A parameter stays symbolic only if
its type includes `Sym`, as `Size` and `Number` do. A list may be given as a tuple, and a `float` as
an int. Where a type allows no tensor, an integer tensor is replaced by its data.
"""

from __future__ import annotations

import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from sotjit.graph.ir import Meta
from sotjit.graph.sizes import Number, Sym

REQUIRED = inspect.Parameter.empty


class KnownTensor(NamedTuple):
    """A shape rule's argument for a tensor whose elements are known at trace time."""

    meta: Meta
    values: list[Number]


class Parameter(NamedTuple):
    """One parameter of an op, as declared by the annotation in its shape rule."""

    default: object
    fits: Callable[[object], bool]
    takes_tensors: bool
    takes_symbols: bool
    takes_known_tensor: bool  # Its rule gets a `KnownTensor`.
    # Its rule gets a `Meta` for a constant tensor whose elements would specialise symbols.
    does_without_formula: bool
    needs_data: bool  # A tensor passed here may decide a size, so its data must be known.


@functools.cache
def parameters_of(rule: Callable[..., Any]) -> dict[str, Parameter]:
    found = {}
    _, *parameters = inspect.signature(rule, eval_str=True).parameters.values()
    for each in parameters:
        parts = set(_parts(each.annotation))
        found[each.name] = Parameter(
            each.default,
            _test(each.annotation),
            bool(parts & {Meta, KnownTensor}),
            Sym in parts,
            KnownTensor in parts,
            {KnownTensor, Meta} <= parts,
            KnownTensor in parts or (int in parts and not parts & {float, Meta}),
        )
    return found


def _parts(annotation: object) -> Iterator[object]:
    yield annotation
    for argument in typing.get_args(annotation):
        yield from _parts(argument)


def _test(annotation: Any) -> Callable[[Any], bool]:
    """Make a predicate that tells whether a value matches a type annotation."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return lambda value: any(type(value) is type(x) and value == x for x in arguments)
    if origin is list:
        item_fits = _test(arguments[0])
        return lambda value: type(value) is list and all(map(item_fits, value))
    if origin in (types.UnionType, typing.Union):
        tests = [_test(each) for each in arguments if each is not Sym]
        if Sym in arguments:
            return lambda value: any(test(getattr(value, "hint", value)) for test in tests)
        return lambda value: any(test(value) for test in tests)
    if annotation is object:
        return lambda value: not isinstance(value, Meta | Sym)
    kinds = {float: (int, float), None: (type(None),)}
    accepted = kinds.get(annotation, (annotation,))
    return lambda value: type(value) in accepted
