"""Statements, loops and stack shapes are those of the frames that CPython runs."""

import argparse
import inspect
import json.encoder
import textwrap

import pytest

from sotjit.cpython.control_flow import control_flow
from sotjit.cpython.decode import decode


def sample(rows, manager):
    total = 0
    for row in rows:
        with manager:
            while total < 9:
                total += max(
                    row,
                    1,
                )
        try:
            total += 1
        except KeyError:
            total = 0
    return total


def test_statements_know_their_loops_and_their_stack():
    listing = decode(sample.__code__)
    flow, first = control_flow(listing), sample.__code__.co_firstlineno
    found = {}
    for index in flow.statements:
        shape = len(flow.loops_around(index)), flow.stacks[index].depth
        found.setdefault(listing.lineno(index) - first, shape)
    assert found == {1: (0, 0), 2: (0, 0), 3: (1, 1), 4: (1, 2), 5: (2, 2), 10: (1, 1), 13: (0, 0)}


@pytest.mark.parametrize("module", [argparse, json.encoder, textwrap])
def test_a_function_returns_with_one_value_on_its_stack(module):
    owners = [module, *(cls for _, cls in inspect.getmembers(module, inspect.isclass))]
    listings = [
        decode(f.__code__) for x in owners for f in vars(x).values() if inspect.isfunction(f)
    ]
    depths = {
        stack.depth
        for listing in listings
        for index, stack in control_flow(listing).stacks.items()
        if listing.instructions[index].op == "RETURN_VALUE"
    }
    assert depths == {1}
