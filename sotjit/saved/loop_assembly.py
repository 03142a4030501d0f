"""Joins the fragments of a `while` statement into one executable, for one set of sizes.

    while more:                      copy x and more into the outputs
        y, big = fragment_1(x)       while more: call
        if big:                          call fragment_1
            y = fragment_2(y)            if big:     call fragment_2, and copy its result to y'
        x, more = fragment_3(y)          if not big: copy y to y'
                                         call fragment_3, and copy its results over x and more

Nothing is compiled here. The executable calls the code that Python would have called, so it gives
the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import paddle

from sotjit.backends.native.codegen.assemble import BufferInterface
from sotjit.backends.native.codegen.calls import Caller, Operand
from sotjit.backends.native.runtime.frozen import DerivedInputs
from sotjit.backends.native.runtime.loader import load
from sotjit.backends.native.schedule.layout import Buffer
from sotjit.backends.native.sole_segment import Stored
from sotjit.backends.native.target import Target
from sotjit.graph import sizes
from sotjit.graph.eager_probe import meta_of
from sotjit.graph.ir import Meta
from sotjit.paddle_compat.ops import c_ops
from sotjit.saved.fragments import ProgramFragment, ProgramSite
from sotjit.saved.program import Block, If, Move, Ops, Slot, While, assigned_in

Sites: TypeAlias = Mapping[tuple[Ops, int], ProgramSite]
_Scope: TypeAlias = dict[Slot, Stored]  # Where the slots that the loop assigns lie at some point.

# The state is copied in each turn, and no temporary shares its memory. With more bytes than this,
# that would cost more than Python's work between the fragments does.
_MOST_BYTES = 1 << 18


class NotNative(Exception):
    """The loop cannot be one executable at these sizes, or some side of it has not yet run."""


class AssembledLoop(NamedTuple):
    """`function` takes the `inputs` and what each fragment derives from its weights."""

    function: Callable[..., Sequence[paddle.Tensor]]
    inputs: Sequence[Slot]
    fragments: Sequence[ProgramFragment]
    outputs: Sequence[Slot]

    def run(self, values: list[Any]) -> bool:
        """Run all the remaining turns. Returns False, having done nothing, if it cannot."""
        arguments = [values[slot.number] for slot in self.inputs]
        for fragment in self.fragments:
            if (derived := _derived_inputs(fragment, values)) is None:
                return False
            arguments += *derived.leading, *derived.trailing
        for slot, tensor in zip(self.outputs, self.function(*arguments)):
            values[slot.number] = tensor
        return True


def assemble(loop: While, sites: Sites, values: Sequence[Any], target: Target) -> AssembledLoop:
    """The executable for a loop that is at its head with these `values`. Raises `NotNative`."""
    assembler, caller = _Assembler(sites, values, target), Caller()
    carried = assembler.add_loop(caller, loop, {}, "output")
    inputs = [*(x.buffer for x in assembler.inputs.values()), *assembler.derived]
    routine = caller.finish(BufferInterface(inputs, [*carried.values()]), target)
    return AssembledLoop(
        load(routine.executable), [*assembler.inputs], assembler.fragments, [*carried]
    )


def _derived_inputs(fragment: ProgramFragment, values: Sequence[Any]) -> DerivedInputs | None:
    assert fragment.segment
    return fragment.segment.derived_inputs([values[number] for number in fragment.inputs])


def _in_order(slots: Iterable[Slot]) -> list[Slot]:
    return sorted(slots, key=lambda slot: slot.number)


class _Assembler:
    """Follows statements with shapes in place of tensors, and adds their launches to a caller."""

    def __init__(self, sites: Sites, values: Sequence[Any], target: Target) -> None:
        self.sites, self.values, self.target = sites, values, target
        self.inputs: _Scope = {}
        self.fragments: list[ProgramFragment] = []
        self.derived: list[Buffer] = []
        self.bytes = 0

    def add_block(self, caller: Caller, block: Block, scope: _Scope) -> None:
        for statement in block:
            match statement:
                case Ops():
                    scope |= self._add_ops(caller, statement, scope)
                case Move(targets, sources):
                    scope |= {x: self._read(y, scope) for x, y in zip(targets, sources)}
                case If():
                    scope |= self._add_branch(caller, statement, scope)
                case While():
                    scope |= self.add_loop(caller, statement, scope, "arena")
                case _:
                    raise NotNative

    def add_loop(self, caller: Caller, loop: While, scope: _Scope, space: str) -> _Scope:
        """Add a loop, and return the homes of the slots that it carries."""
        carried = _in_order(loop.live & assigned_in(loop.body))
        homes = {slot: self._new(self._read(slot, scope).meta, space) for slot in carried}
        self._store(caller, homes, scope)
        body, inner = Caller(), scope | homes
        flag = self._flag(loop.condition, inner)
        self.add_block(body, loop.body, inner)
        self._store(body, homes, inner)
        caller.run_while(flag, body, self.target)
        return homes

    def _add_branch(self, caller: Caller, branch: If, scope: _Scope) -> _Scope:
        joined = _in_order(branch.live & assigned_in([branch]))
        flag, homes = self._flag(branch.condition, scope), _Scope()
        for outcome, block in ((True, branch.then), (False, branch.otherwise)):
            side, inner = Caller(), dict(scope)
            self.add_block(side, block, inner)
            homes = homes or {x: self._new(self._read(x, inner).meta, "arena") for x in joined}
            self._store(side, homes, inner)
            caller.run_if(flag, outcome, side, self.target)
        return homes

    def _add_ops(self, caller: Caller, ops: Ops, scope: _Scope) -> _Scope:
        if not ops.calls:
            return {}
        if (site := self.sites.get((ops, 0))) is None:
            raise NotNative
        stand_ins = [*self.values]
        for slot in (slot for slot, *_ in site.operands if slot in scope):
            dtype = getattr(paddle, scope[slot].buffer.dtype)
            stand_ins[slot.number] = c_ops.empty([*scope[slot].shape], dtype, paddle.CPUPlace())
        key, numbers = site.describe(stand_ins)
        fragment = site.find(key, numbers)
        if not (fragment and fragment.segment and fragment.length == len(ops.calls)):
            raise NotNative
        if (derived := _derived_inputs(fragment, self.values)) is None:
            raise NotNative
        blocks = [[Buffer("input", 1, "uint8") for _ in each] for each in derived]
        self.fragments.append(fragment)
        self.derived += (buffer for each in blocks for buffer in each)
        inputs = [self._read(Slot(number), scope) for number in fragment.inputs]
        symbols = [numbers[position] for position in fragment.symbols]
        results = fragment.segment.add_to(caller, inputs, blocks, symbols)
        return {Slot(k): self._counted(x) for k, x in zip(fragment.outputs, results)}

    def _store(self, caller: Caller, homes: _Scope, scope: _Scope) -> None:
        """Copy each slot to its home, as if all were read before any is written."""
        copies, written = [], {home.buffer for home in homes.values()}
        for slot, home in homes.items():
            if (source := self._read(slot, scope)) == home:
                continue
            if source.meta != home.meta:
                raise NotNative
            if source.buffer in written:
                _copy(caller, source, source := self._new(source.meta, "arena"))
            copies.append((source, home))
        for source, home in copies:
            _copy(caller, source, home)

    def _read(self, slot: Slot, scope: _Scope) -> Stored:
        if slot in scope:
            return scope[slot]
        if not isinstance(tensor := self.values[slot.number], paddle.Tensor):
            raise NotNative
        return self.inputs.setdefault(slot, Stored.like(meta_of(tensor), "input"))

    def _flag(self, slot: Slot, scope: _Scope) -> Buffer:
        flag = self._read(slot, scope).buffer
        if (flag.dtype, flag.size) != ("bool", 1):
            raise NotNative
        return flag

    def _new(self, meta: Meta, space: str) -> Stored:
        return self._counted(Stored.like(meta, space))

    def _counted(self, stored: Stored) -> Stored:
        self.bytes += sizes.hint(stored.buffer.nbytes)
        if self.bytes > _MOST_BYTES or not stored.buffer.size:
            raise NotNative
        return stored


def _copy(caller: Caller, source: Stored, target: Stored) -> None:
    caller.copy(Operand(source.buffer), Operand(target.buffer), target.buffer.size)
