"""Joins a target's fragments into one program of the register machine, for the whole model.

It is the program that the JIT assembles for a loop (`saved/loop_assembly.py`). But there is no
Python for a side exit to return to, so each one is an error with a message.
"""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import numpy as np
import paddle

from sotjit.backends.native.codegen.machine import Label
from sotjit.backends.native.executable.data import Executable
from sotjit.errors import ExportError
from sotjit.exporting.sites import Sites
from sotjit.exporting.weights_file import Section, WeightsFile
from sotjit.paddle_compat import versions
from sotjit.paddle_compat.zero_copy import array_on
from sotjit.saved import tensor_arrays
from sotjit.saved.legacy.importer import require_value
from sotjit.saved.loop_assembly import Assembler, Rest
from sotjit.saved.program import OpCall, Plain, Spec


class Status(enum.IntEnum):
    """Those of `sotjit_status`, in `standalone/api.h`, that an exit can have."""

    OK = 0
    BAD_SHAPE = 3
    BAD_DATA = 4


class Preload(NamedTuple):
    register: int
    section: Section
    spec: Spec


class Build(NamedTuple):
    """The model as compiled for one target. `standalone/model.h` describes the fields."""

    target: str
    executable: Executable
    operands: list[Section]
    preloads: list[Preload]
    exits: list[tuple[Status, str]]
    register_count: int
    inputs: list[int]
    outputs: list[int]


class _WholeAssembler(Assembler):
    def add_plain(self, call: OpCall, end: Label) -> None:
        if call.target is require_value:  # Whatever reads an empty register takes an exit.
            self.writer.jump(end)
        else:
            super().add_plain(call, end)


def build_for(name: str, sites: Sites, file: WeightsFile) -> Build:
    """Assemble the program for the target `name`, and add the weights that it reads to `file`."""
    program, weights = sites.source.program, sites.source.weights
    assembler = _WholeAssembler(program, sites.sites, sites.calls[name])
    inputs = [*assembler.registers_of(program.inputs.values())]
    assembler.add_block(Label(), program.body, [], end := Label())
    for call in assembler.unassembled:
        raise ExportError(f"the op {call.name} of {sites.source.name} runs only in Python")
    assembler.writer.place(end)
    assembler.add_exit(Rest([]))
    outputs = [*assembler.registers_of(slot for _, slot in program.outputs)]
    given = assembler.operands(weights)
    assert given is not None
    preloads = [
        Preload(register, file.add(_memory(x)), Spec(versions.name_of(x.dtype), tuple(x.shape)))
        for slot, register in assembler.registers.items()
        if (x := weights[slot.number]) is not None
    ]
    return Build(
        name,
        assembler.writer.finish(sites.targets[name]),
        [file.add(_memory(x)) for x in given],
        preloads,
        [*map(_exit, assembler.exits)],
        len(assembler.registers),
        inputs,
        outputs,
    )


def _memory(operand: Any) -> np.ndarray:
    """The elements of a tensor, or of the owner in a pair of an address and its owner."""
    owner = operand[1] if isinstance(operand, tuple) else operand
    if isinstance(owner, paddle.Tensor):
        return array_on(owner.detach().cpu().contiguous()) if owner.size else np.empty(0)
    return np.empty(0) if owner is None else owner


def _exit(rest: Rest) -> tuple[Status, str]:
    if rest.ops:
        return Status.BAD_SHAPE, (
            "the sizes do not fit the model, or no code was compiled for them. If Paddle accepts "
            "them, export the model with them as an example"
        )
    match rest.block[:1]:
        case []:
            return Status.OK, ""
        case [Plain(call)] if call.target is tensor_arrays.check:
            return Status.BAD_DATA, tensor_arrays.FAILED_CHECK
        case [Plain(call)]:
            return Status.BAD_DATA, f"the op {call.name} does not fit its array of tensors"
    return Status.BAD_SHAPE, "the condition of a branch or a loop is not one bool"
