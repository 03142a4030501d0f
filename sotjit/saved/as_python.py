"""A program as a Python function, which the bytecode tracer can follow into its caller's graph.

The function is built as a syntax tree, so nothing from a file is ever parsed as code.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from sotjit.saved.program import Block, If, Move, OpCall, Ops, Plain, Program, Slot, While


def function_of(program: Program, filename: str) -> Callable[..., list[Any]]:
    """The program as a function from (list of inputs, list of weights) to a list of outputs."""
    writer, module = _SourceWriter(), ast.parse("def program(inputs, weights): pass")
    definition: Any = module.body[0]
    definition.body = [
        _unpack(list(program.inputs.values()), ast.Name("inputs", ast.Load())),
        _unpack(list(program.weights.values()), ast.Name("weights", ast.Load())),
        *writer.block(program.body),
        ast.Return(writer.expression([slot for _, slot in program.outputs])),
    ]
    exec(compile(ast.fix_missing_locations(module), filename, "exec"), writer.namespace)
    return writer.namespace.pop("program")


def _name(slot: Slot | None, context: ast.expr_context) -> ast.expr:
    return ast.Name(f"t{slot.number}" if slot else "_", context)


def _unpack(slots: Sequence[Slot | None], value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.List([_name(slot, ast.Store()) for slot in slots], ast.Store())], value)


def _flat(results: Any) -> list[Any]:
    if isinstance(results, list | tuple):
        return [leaf for item in results for leaf in _flat(item)]
    return [results]


class _SourceWriter:
    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {}
        self.names: dict[int, str] = {}

    def expression(self, value: Any) -> ast.expr:
        if isinstance(value, Slot):
            return _name(value, ast.Load())
        if isinstance(value, np.ndarray):
            return self.expression(value.tolist())
        if isinstance(value, list | tuple):
            return ast.List([self.expression(item) for item in value], ast.Load())
        if value is None or type(value) in (bool, int, float, str):
            return ast.Constant(value)
        self.namespace[self.names.setdefault(id(value), f"k{len(self.names)}")] = value
        return ast.Name(self.names[id(value)], ast.Load())

    def invocation(self, function: Callable[..., Any], *args: ast.expr) -> ast.expr:
        return ast.Call(self.expression(function), list(args), [])

    def call(self, call: OpCall) -> Iterator[ast.stmt]:
        value = self.invocation(call.target, *map(self.expression, call.args))
        if call.gives_lists:
            yield _unpack(call.results, self.invocation(_flat, value))
        elif len(call.results) > 1:
            yield _unpack(call.results, value)
        else:
            yield ast.Assign([_name(call.results[0], ast.Store())], value)
        if dead := [_name(slot, ast.Del()) for slot in call.dead if slot not in call.results]:
            yield ast.Delete(dead)

    def block(self, block: Block) -> list[ast.stmt]:
        lines: list[ast.stmt] = []
        for statement in block:
            match statement:
                case Ops(calls):
                    lines += (line for call in calls for line in self.call(call))
                case Plain(call):
                    lines += self.call(call)
                case Move(targets, sources):
                    lines.append(_unpack(targets, self.expression(sources)))
                case If(condition, then, otherwise):
                    test = self.expression(condition)
                    lines.append(ast.If(test, self.block(then), self.block(otherwise)))
                case While(condition, body):
                    lines.append(ast.While(self.expression(condition), self.block(body), []))
        return lines or [ast.Pass()]
