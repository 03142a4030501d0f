"""Gives a schedule's buffers their places, and binds it to sizes for the C runner."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops

from sotjit.backends.native import _runner, epilogues, heavy, pool, residency, tiling
from sotjit.backends.native.layout import Access, Buffer
from sotjit.backends.native.loops import Loop
from sotjit.backends.native.prims import Shape
from sotjit.backends.native.schedule import Call
from sotjit.backends.native.tiling import Chain
from sotjit.graph import sizes
from sotjit.graph.ir import leaves
from sotjit.graph.sizes import Sym

_runner.configure(paddle.Tensor.data_ptr, paddle.Tensor.is_contiguous, _C_ops.assign)
_LARGE_BYTES = 2**22  # The memory of such a program is worth some milliseconds of compile time.
_BINDINGS = 256  # How many sets of sizes a program remembers.
_ABSOLUTE, _ARENA, _FIRST_INPUT = range(3)  # The runner's bases.


def _function(parameters: Iterable[object], source: str, **names: object) -> Callable[..., Any]:
    text = f"lambda {', '.join(map(str, parameters))}: {source}"
    return eval(compile(text, "<sotjit program>", "eval"), sizes.NAMESPACE | names)


def _bytes(buffer: Buffer) -> Any:
    return buffer.size * buffer.itemsize


def _largest(numbers: Iterable[Any]) -> Any:
    """Their maximum as one flat call, however many they are."""
    distinct = tuple(dict.fromkeys(numbers))
    largest = max(map(sizes.hint, distinct))
    if not any(isinstance(number, Sym) for number in distinct):
        return largest
    return Sym("max", distinct, f"max({distinct})", largest)


def plan_arena(steps: Sequence[Chain | Call]) -> list[list[Buffer]]:
    """Slots of memory, each with the buffers that take turns in it."""
    last = {buffer: step for step in steps for buffer in step.buffers if buffer.space == "arena"}
    slots: list[list[Buffer]] = []
    room: list[int] = []
    slot_of: dict[Buffer, int] = {}
    free: list[int] = []
    for step in steps:
        buffers = [buffer for buffer in dict.fromkeys(step.buffers) if buffer in last]
        for buffer in buffers:
            if buffer not in slot_of:
                need = sizes.hint(_bytes(buffer))
                # The closest in size, and of those the latest freed, as it may still be in cache.
                fits = [slot for slot in free[:-65:-1] if room[slot] <= 8 * need + 4096]
                slot = min(
                    fits, key=lambda s: (room[s] < need, abs(room[s] - need)), default=len(slots)
                )
                if fits:
                    free.remove(slot)
                else:
                    slots.append([])
                    room.append(0)
                slots[slot].append(buffer)
                slot_of[buffer], room[slot] = slot, max(room[slot], need)
        free += [slot_of[buffer] for buffer in buffers if last[buffer] is step]
    return slots


def _prepare(call: Call, layouts: Sequence[Any], frozen: heavy.Frozen | None) -> heavy.Step:
    """`layouts` has the shape and strides of the inputs and outputs, and then the attribute."""
    *tensors, attr = layouts
    op, dtype, operands = call.op, call.dtype, [heavy.Strided(*pair) for pair in tensors]
    if op == "matmul":
        return heavy.matmul(dtype, *operands, call.epilogue, frozen)  # type: ignore[call-arg, arg-type]
    if op.startswith("attention"):
        count = 3 if op == "attention" else 4
        masks = operands[count : len(call.inputs)]
        return getattr(heavy, op)(
            dtype, *operands[:count], *operands[len(call.inputs) :], attr, *masks
        )
    if op.startswith("pool"):
        kind, kernel, window = attr
        if op == "pool_grad" and kind != "max":  # It reads no input, but wants its shape.
            operands[0] = operands[-1]
        return getattr(heavy, op)(dtype, kind, *operands, kernel, heavy.Window(*window))
    more = (call.epilogue, frozen) if op == "conv" else ()
    return getattr(heavy, op)(dtype, *operands, heavy.Window(*attr[0]), attr[1], *more)


def _operands(step: Chain | Call) -> list[Access]:
    if isinstance(step, Chain):
        return step.operands
    count = {"attention": 3, "attention_grad": 4}.get(step.op, len(step.inputs))
    tensors = [*step.inputs[:count], *step.outputs, *step.inputs[count:]]  # A mask comes last.
    return [*(tensor.access for tensor in tensors), *step.extras]


class Program:
    """Steps, ready to run as `function(*inputs, *symbols)`, which gives the outputs.

    The `saved` buffers lie together in one tensor. It is the last output of a program that
    `saves`, and the last input of any other.
    """

    def __init__(
        self,
        steps: list[Loop | Call],
        inputs: Sequence[Buffer],
        outputs: Sequence[tuple[Buffer, Shape]],
        symbols: Sequence[Sym],
        saved: Sequence[Buffer] = (),
        saves: bool = False,
    ) -> None:
        written = {buffer for step in steps for buffer in step.written if buffer.space == "input"}
        chained = list(tiling.chain_loops(epilogues.fold_epilogues(steps)))
        buffers = list(dict.fromkeys(buffer for step in chained for buffer in step.buffers))
        self.is_large = sum(sizes.hint(_bytes(buffer)) for buffer in buffers) >= _LARGE_BYTES
        if self.is_large:
            residency.release()
        self.inputs, self.symbols, self.saves = inputs, symbols, saves
        self.given = len(inputs) + (bool(saved) and not saves)
        self.scalars = [buffer for buffer in buffers if buffer.space == "scalar"]
        self.arrays = {b: np.frombuffer(b.contents, "uint8") for b in buffers if b.space == "array"}
        self.dtypes = [buffer.dtype for buffer, _ in outputs]

        first_output = _FIRST_INPUT + self.given + len(self.scalars)
        bases = {buffer: _FIRST_INPUT + k for k, buffer in enumerate(inputs)}
        bases |= {buffer: _FIRST_INPUT + self.given + k for k, buffer in enumerate(self.scalars)}
        bases |= {buffer: first_output + k for k, (buffer, _) in enumerate(outputs)}
        bases |= dict.fromkeys(
            saved, first_output + len(outputs) if saves else _FIRST_INPUT + len(inputs)
        )
        arena = plan_arena(chained)
        bases |= {buffer: _ARENA for slot in arena for buffer in slot}
        slots = [*arena, *([buffer] for buffer in saved)]
        self.arena_slots = len(arena)

        words = self._write_table(
            chained, bases, {b: k for k, slot in enumerate(slots) for b in slot}
        )
        words += [_largest(map(_bytes, slot)) for slot in slots]
        self.template = np.array([0 if isinstance(word, Sym) else word for word in words], "int64")
        self.table_length = len(words) - len(slots)
        distinct: dict[Sym, int] = {}
        holes = [
            (k, distinct.setdefault(word, len(distinct)))
            for k, word in enumerate(words)
            if isinstance(word, Sym)
        ]
        self.holes = np.array(holes, "int64").reshape(-1, 2).T
        spans = [_bytes(b) * (-1 if b in written else 1) for b in inputs] if written else []
        layouts = [
            (*((t.shape, t.access.strides) for t in call.inputs + call.outputs), call.attr)
            for _, call in self.calls
        ]
        self.varies = [any(isinstance(leaf, Sym) for leaf in leaves(each)) for each in layouts]
        self.fixed = [None if varies else each for each, varies in zip(layouts, self.varies)]
        unknowns = (
            list(distinct),
            [shape for _, shape in outputs],
            spans,
            [each for each, varies in zip(layouts, self.varies) if varies],
        )
        used = set().union(*map(sizes.symbols_in, set(leaves(unknowns))))
        self.key = [symbol for symbol in symbols if symbol in used]
        self.evaluate = _function(self.key, repr(unknowns))

    def _write_table(
        self,
        steps: Sequence[Chain | Call],
        bases: Mapping[Buffer, int],
        slots: Mapping[Buffer, int],
    ) -> list[Any]:
        words: list[Any] = []
        self.calls: list[tuple[int, Call]] = []  # With the place of the step's first word.
        in_slots = []
        for step in steps:
            operands, descriptor = (
                _operands(step),
                step.describe() if isinstance(step, Chain) else [],
            )
            if isinstance(step, Call) and step.op != "check":
                self.calls.append((len(words), step))
            function = _runner.RUN_LOOPS if isinstance(step, Chain) else _runner.RUN_CHECK
            words += [function, 0, len(operands), len(descriptor)]
            for buffer, offset, _ in operands:
                if buffer is None:
                    words += [_ABSOLUTE, offset]
                    continue
                start = self.arrays[buffer].ctypes.data if buffer in self.arrays else 0
                words += [bases.get(buffer, _ABSOLUTE), start + offset * buffer.itemsize]
                if buffer in slots:
                    in_slots.append((len(words) - 1, slots[buffer]))
            words += descriptor
        self.in_slots = np.array(in_slots, "int64").reshape(-1, 2).T
        return words

    def function(self, constants: Mapping[Buffer, int] | None = None) -> Callable[..., Any]:
        """`constants` has the addresses of inputs that never change, and so can be packed once."""
        weights = [call.inputs[-1].access for _, call in self.calls]
        known = constants or {}
        packs = {
            place: heavy.Frozen(known[place.buffer] + place.offset * place.buffer.itemsize)
            for place in weights
            if place.buffer and place.buffer in known and not isinstance(place.offset, Sym)
        }
        frozen = [packs.get(place) for place in weights]
        fixed = [
            each and _prepare(call, each, pack)
            for (_, call), each, pack in zip(self.calls, self.fixed, frozen)
        ]
        bind = functools.lru_cache(_BINDINGS)(functools.partial(self._bind, fixed, frozen))
        bound = bind(*(symbol.hint for symbol in self.key))
        if self.is_large:
            residency.release()
        if not self.symbols:
            return bound
        names = [f"_{k}" for k in range(self.given)]
        arguments = ", ".join([*names, *(repr(buffer.contents) for buffer in self.scalars)])
        source = f"_bind({', '.join(map(repr, self.key))})({arguments})"
        return _function([*names, *self.symbols], source, _bind=bind)

    def _bind(self, fixed: Sequence[Any], frozen: Sequence[Any], *values: int) -> _runner.Bound:
        numbers, shapes, spans, layouts = self.evaluate(*values)
        words = self.template.copy()
        words[self.holes[0]] = np.array(numbers, "int64")[self.holes[1]]
        table, room = words[: self.table_length], (words[self.table_length :] + 63) & -64
        starts = np.cumsum(room) - room
        arena = int(room[: self.arena_slots].sum())
        starts[self.arena_slots :] -= arena
        table[self.in_slots[0]] += starts[self.in_slots[1]]

        prepared, steps, layouts = {}, [], iter(layouts)
        for (position, call), step, pack in zip(self.calls, fixed, frozen):
            if step is None:
                key = call.op, call.dtype, call.epilogue, id(pack), next(layouts)
                if key not in prepared:
                    prepared[key] = _prepare(call, key[-1], pack)
                step = prepared[key]
            steps.append(step)
            table[position], table[position + 1] = step.address, step.desc.ctypes.data
        outputs = [*map(pool.maker, shapes, self.dtypes)]
        if self.saves:
            outputs.append(pool.maker([int(room.sum()) - arena], "uint8"))
        scratch = max((step.scratch for step in steps), default=0)
        count, spans = self.given + len(self.scalars), np.array(spans, "int64").tobytes()
        return _runner.Bound(
            table.tobytes(),
            count,
            tuple(outputs),
            spans,
            arena + scratch,
            arena,
            (steps, self.arrays),
        )
