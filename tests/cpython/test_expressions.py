import argparse
import asyncio.base_events
import dataclasses
import inspect
import types
import typing

import paddle
import pytest
from support.tracing import jit

import sotjit
from sotjit.cpython import expressions
from sotjit.cpython.decode import decode


def pause():
    sotjit.psdb.breakgraph()
    return 1


def joined(a, b, by=None):
    return a + b


def operand(x, box):
    return (x * 2 + 1) * pause()


def argument(x, box):
    return joined(paddle.scale(x, bias=2), pause())


def item(x, box):
    return box.rows[0][1:, ...] * pause()


def either(x, box):
    # Python 3.12 would give each branch its own copy of a plain `return`.
    return (x if box.rows else -x) * pause() + (1 if box.rows else 2)


def assigned(x, box):
    kept = paddle.to_tensor(x.numpy())
    return kept * 2


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (operand, "((x * 2) + 1)"),
        (argument, "paddle.scale(x, bias=2)"),
        (item, "box.rows[0][1:, ...]"),
        (either, "(x if ... else -x)"),
        (assigned, "kept"),
    ],
)
def test_a_value_on_the_stack_at_a_break_is_named_by_its_expression(fn, name):
    sotjit.reset()
    with sotjit.record() as report:
        for dtype in ("float32", "float64"):
            x = paddle.ones([3], dtype)
            jit(fn)(x, types.SimpleNamespace(rows=[x]))
    assert report.recompiles[-1].guard == f"{name}.dtype is paddle.float32"


def nested(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)


@pytest.mark.parametrize("module", [argparse, asyncio.base_events, dataclasses, typing])
def test_the_stacks_of_real_code_are_as_deep_as_cpythons(module):
    for code in nested(compile(inspect.getsource(module), "module.py", "exec")):
        listing = decode(code)
        for index, stack in expressions._stacks(listing).items():
            instruction = listing.instructions[index]
            assert len(stack) <= code.co_stacksize + 1, (code, instruction)
            assert instruction.op != "RETURN_VALUE" or len(stack) == 1, (code, instruction)
