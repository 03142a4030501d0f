import argparse
import asyncio.base_events
import dataclasses
import inspect
import opcode
import types
import typing

from sotjit.cpython.decode import decode
from sotjit.opcodes import HANDLERS

# Prefixes, and opcodes that the compiler never emits.
NOT_INSTRUCTIONS = set(
    """CACHE ENTER_EXECUTOR EXIT_INIT_CHECK EXTENDED_ARG INTERPRETER_EXIT KW_NAMES PRECALL
    RESERVED""".split()
)


def nested(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)


def test_every_opcode_decodes_to_instructions_with_handlers():
    template = (lambda a: (a.b, a.c, a.d)).__code__
    real = {
        name for name, number in opcode.opmap.items() if number < 256 and "INSTRUMENTED" not in name
    }
    for name in real - NOT_INSTRUCTIONS:
        padding = bytes([opcode.opmap["NOP"], 0]) * 16
        code = template.replace(co_code=bytes([opcode.opmap[name], 0]) + padding)
        assert {instruction.op for instruction in decode(code).instructions} <= HANDLERS.keys(), (
            name
        )


def test_jumps_and_handlers_of_real_code_lead_to_instructions():
    for module in (argparse, asyncio.base_events, dataclasses, typing):
        for code in nested(compile(inspect.getsource(module), "module.py", "exec")):
            instructions = decode(code).instructions
            for instruction in instructions:
                assert instruction.op in HANDLERS
                for jump in (instruction, instruction.handler):
                    if jump and jump.target is not None:
                        assert instructions[jump.target].offset is not None
