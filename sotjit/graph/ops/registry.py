"""The table of op schemas, and the binding of a call to its schema and parameters.

`x + y`, `y.__radd__(x)` and `c_ops.add(x, y)` are all `add` with the parameters x and y. The
in-place `add_` derives its schema from that of `add`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from sotjit.graph.ops.parameters import REQUIRED, Parameter, parameters_of
from sotjit.graph.schema import NO_SCHEMA, OpSchema, Writes
from sotjit.paddle_compat import versions
from sotjit.paddle_compat.ops import METHOD_OPS

Rule = TypeVar("Rule", bound=Callable[..., Any])

OPS: dict[str, OpSchema] = {}


def op(names: str, dtypes: tuple[str, ...], **fields: Any) -> Callable[[Rule], Rule]:
    """Decorator that registers a shape rule as the schema of each space-separated op name.

    `fields` are the other fields of `OpSchema`.
    """

    def register(rule: Rule) -> Rule:
        _register(names, OpSchema(rule, dtypes, **fields))
        return rule

    return register


# For an op that the `pir` backend leaves to its eager call.
dynamic_op = functools.partial(op, static=False)


def op_without_rule(names: str, **fields: Any) -> None:
    """Register schemas for ops with no shape rule, whose results are found by a dry run."""
    _register(names, dataclasses.replace(NO_SCHEMA, **fields))


def _register(names: str, schema: OpSchema) -> None:
    for name in names.split():
        assert name not in OPS, name
        OPS[name] = schema


_ARITHMETIC = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "elementwise_pow",
    "matmul": "matmul",
}
_REFLECTED = {f"__r{method}__": name for method, name in _ARITHMETIC.items()}
_METHODS = {
    **{f"__{method}__": name for method, name in _ARITHMETIC.items()},
    **_REFLECTED,
    "__eq__": "equal",
    "__ne__": "not_equal",
    "__lt__": "less_than",
    "__le__": "less_equal",
    "__gt__": "greater_than",
    "__ge__": "greater_equal",
    **METHOD_OPS,
}


def name_of(target: Callable[..., Any]) -> str:
    return _METHODS.get(target.__name__, target.__name__)


@functools.cache
def schema_of(name: str) -> OpSchema:
    if name in OPS or not name.endswith("_"):
        return OPS.get(name, NO_SCHEMA)
    pure = OPS.get(name[:-1], NO_SCHEMA)
    return dataclasses.replace(pure, writes=Writes.CONTENTS, keywords=None)


def _keywords(schema: OpSchema) -> dict[str, str]:
    """Map each keyword that an op accepts to the name of its parameter in the schema."""
    if schema.rule is None or schema.keywords is None:
        return {}
    aliases = (word.partition("=") for word in schema.keywords.split())
    own = {name: name for name in parameters_of(schema.rule)}
    return own | {"input": "x"} | {alias: name for alias, _, name in aliases}


def parameter_at(name: str, position: int | str) -> Parameter | None:
    if (schema := schema_of(name)).rule is None:
        return None
    parameters = parameters_of(schema.rule)
    if isinstance(position, str):
        return parameters.get(_keywords(schema).get(position, ""))
    return list(parameters.values())[position] if position < len(parameters) else None


class Binding(NamedTuple):
    """An op call matched to its schema."""

    schema: OpSchema  # With its `overrides` for this call applied.
    params: dict[str, Any] | None  # The arguments by name, or None if they do not match.


def bind(target: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Binding:
    schema = schema_of(name_of(target))
    args = versions.newest_arguments(target.__name__, args)
    params = _params(schema, args[::-1] if target.__name__ in _REFLECTED else args, kwargs)
    if params is None:
        return Binding(dataclasses.replace(schema, fallible=True, saves=NO_SCHEMA.saves), None)
    if schema.overrides and (fields := schema.overrides(params)):
        schema = dataclasses.replace(schema, **fields)
    return Binding(schema, params)


def _params(
    schema: OpSchema, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any] | None:
    if schema.rule is None:
        return None
    parameters = parameters_of(schema.rule)
    if len(args) == len(parameters) + 1 and isinstance(args[-1], str | None):
        args = args[:-1]  # A name, which eager mode ignores.
    if len(args) > len(parameters):
        return None
    passed = dict(zip(parameters, args))
    for keyword, value in kwargs.items():
        if keyword != "name" and not (keyword == "out" and value is None):
            name = _keywords(schema).get(keyword)
            if name is None or name in passed:
                return None
            passed[name] = value
    params = {name: passed.get(name, each.default) for name, each in parameters.items()}
    return None if any(value is REQUIRED for value in params.values()) else params
