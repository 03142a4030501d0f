"""Writes steps as the table that the C runner reads, and fills in the sizes of each call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops

from sotjit.backends.native import kernels
from sotjit.backends.native.runtime import _runner, calls, pool, residency
from sotjit.backends.native.schedule import arena, epilogues, tiling
from sotjit.backends.native.schedule.layout import Buffer
from sotjit.backends.native.schedule.loops import Loop
from sotjit.backends.native.schedule.steps import Call, Tensor
from sotjit.backends.native.schedule.tiling import Chain
from sotjit.graph import sizes
from sotjit.graph.ir import leaves
from sotjit.graph.sizes import Sym
from sotjit.prims.build import Shape
from sotjit.prims.primitives import CHECK

_runner.configure(paddle.Tensor.data_ptr, paddle.Tensor.is_contiguous, _C_ops.assign)
_LARGE_BYTES = 2**22  # The memory of such a program is worth some milliseconds of compile time.
_BINDINGS = 256  # How many sets of sizes a program remembers.
_ABSOLUTE, _ARENA, _FIRST_INPUT = range(3)  # The runner's bases.
_SAVED = Buffer("saved", 0, "bool")  # Stands for the tensor that holds all saved buffers.


def _function(parameters: Iterable[object], source: str, **names: object) -> Callable[..., Any]:
    text = f"lambda {', '.join(map(str, parameters))}: {source}"
    return eval(compile(text, "<sotjit program>", "eval"), sizes.NAMESPACE | names)


def _is_symbolic(tree: Any) -> bool:
    return any(isinstance(leaf, Sym) for leaf in leaves(tree))


def _columns(pairs: Sequence[tuple[int, int]]) -> np.ndarray:
    return np.array(pairs, "int64").reshape(-1, 2).T


class _Table:
    """The runner's words, with holes for symbolic sizes and for where the slots start.

    `tensors` are the inputs and the outputs, in the runner's order.
    """

    def __init__(
        self, steps: Sequence[Chain | Call], tensors: Sequence[Buffer], saved: Sequence[Buffer]
    ) -> None:
        slots = arena.plan(steps)
        self.bases = {buffer: _FIRST_INPUT + k for k, buffer in enumerate(tensors)}
        self.bases |= {buffer: _ARENA for slot in slots for buffer in slot}
        self.bases |= {buffer: self.bases[_SAVED] for buffer in saved}
        self.arena_slots = len(slots)
        slots += ([buffer] for buffer in saved)
        self.slot_of = {buffer: k for k, slot in enumerate(slots) for buffer in slot}

        self.words: list[Any] = []
        self.calls: dict[int, Call] = {}  # By the position of the step's first word.
        self.arrays: list[np.ndarray] = []  # The constants that the words point to.
        self.in_slots = _columns([pair for step in steps for pair in self._write(step)])
        self.length = len(self.words)
        self.words += map(arena.slot_bytes, slots)

        holes = {k: word for k, word in enumerate(self.words) if isinstance(word, Sym)}
        numbers = {word: k for k, word in enumerate(dict.fromkeys(holes.values()))}
        self.unknowns, self.holes = (
            list(numbers),
            _columns([(k, numbers[word]) for k, word in holes.items()]),
        )
        self.template = np.array(
            [0 if k in holes else x for k, x in enumerate(self.words)], "int64"
        )

    def _write(self, step: Chain | Call) -> list[tuple[int, int]]:
        """Append the step. Give the position and the slot of each offset that is within a slot."""
        if isinstance(step, Chain):
            function, operands, descriptor = _runner.RUN_LOOPS, step.operands, step.describe()
        else:
            function, operands, descriptor = _runner.RUN_CHECK, calls.operands(step), []
            if step.prim is not CHECK:  # Its function depends on the sizes.
                self.calls[len(self.words)] = step
        self.words += [function, 0, len(operands), len(descriptor)]
        in_slots = []
        for buffer, offset, _ in operands:
            if buffer is None:
                self.words += [_ABSOLUTE, offset]
            elif buffer.space == "array":
                self.arrays.append(np.frombuffer(buffer.contents, "uint8"))
                self.words += [_ABSOLUTE, self.arrays[-1].ctypes.data + offset * buffer.itemsize]
            else:
                self.words += [self.bases[buffer], offset * buffer.itemsize]
                if buffer in self.slot_of:
                    in_slots.append((len(self.words) - 1, self.slot_of[buffer]))
        self.words += descriptor
        return in_slots

    def fill(self, unknowns: Sequence[int]) -> tuple[np.ndarray, int, int]:
        """The words, and the bytes of the arena and of the saved buffers."""
        words = self.template.copy()
        words[self.holes[0]] = np.array(unknowns, "int64")[self.holes[1]]
        table, room = words[: self.length], (words[self.length :] + 63) & -64
        starts, arena_bytes = np.cumsum(room) - room, int(room[: self.arena_slots].sum())
        starts[self.arena_slots :] -= arena_bytes
        table[self.in_slots[0]] += starts[self.in_slots[1]]
        return table, arena_bytes, int(room.sum()) - arena_bytes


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
        self.is_large = sum(sizes.hint(buffer.nbytes) for buffer in buffers) >= _LARGE_BYTES
        if self.is_large:
            residency.release()
        self.inputs = [*inputs, _SAVED] if saved and not saves else inputs
        self.scalars = [buffer for buffer in buffers if buffer.space == "scalar"]
        self.outputs, self.symbols, self.saves = [buffer for buffer, _ in outputs], symbols, saves
        tensors = [*self.inputs, *self.scalars, *self.outputs, *[_SAVED] * saves]
        self.table = _Table(chained, tensors, saved)

        numbers = {at: calls.numbers(call) for at, call in self.table.calls.items()}
        varying = {at: each for at, each in numbers.items() if _is_symbolic(each)}
        self.fixed = {at: each for at, each in numbers.items() if at not in varying}
        spans = [-x.nbytes if x in written else x.nbytes for x in inputs] if written else []
        unknowns = self.table.unknowns, [shape for _, shape in outputs], spans, varying
        used = set().union(*map(sizes.symbols_in, set(leaves(unknowns))))
        self.key = [symbol for symbol in symbols if symbol in used]
        self.evaluate = _function(self.key, repr(unknowns))

    def function(self, constants: Mapping[Buffer, int] | None = None) -> Callable[..., Any]:
        """`constants` has the addresses of inputs that never change, and so can be packed once."""
        frozen = self._frozen_weights(constants or {})
        fixed = {
            at: calls.prepare(self.table.calls[at], each, frozen.get(at))
            for at, each in self.fixed.items()
        }
        bind = functools.lru_cache(_BINDINGS)(functools.partial(self._bind, fixed, frozen))
        bound = bind(*(symbol.hint for symbol in self.key))
        if self.is_large:
            residency.release()
        if not self.symbols:
            return bound
        names = [f"_{k}" for k in range(len(self.inputs))]
        arguments = ", ".join([*names, *(repr(buffer.contents) for buffer in self.scalars)])
        source = f"_bind({', '.join(map(repr, self.key))})({arguments})"
        return _function([*names, *self.symbols], source, _bind=bind)

    def _frozen_weights(self, constants: Mapping[Buffer, int]) -> dict[int, kernels.Frozen]:
        shared: dict[Tensor, kernels.Frozen] = {}
        frozen = {}
        for at, call in self.table.calls.items():
            weight = call.inputs[-1]
            buffer, offset, _ = weight.access
            if buffer and buffer in constants and not _is_symbolic(weight):
                address = constants[buffer] + offset * buffer.itemsize
                frozen[at] = shared.setdefault(weight, kernels.Frozen(address))
        return frozen

    def _bind(
        self, fixed: Mapping[int, kernels.Step], frozen: Mapping[int, kernels.Frozen], *values: int
    ) -> _runner.Bound:
        unknowns, shapes, spans, varying = self.evaluate(*values)
        table, arena_bytes, saved_bytes = self.table.fill(unknowns)
        steps, alike = dict(fixed), {}
        for at, numbers in varying.items():  # Layers of one shape share the work of preparing.
            call = self.table.calls[at]
            key = call.prim, call.dtype, call.epilogue, id(frozen.get(at)), numbers
            if key not in alike:
                alike[key] = calls.prepare(call, numbers, frozen.get(at))
            steps[at] = alike[key]
        for at, step in steps.items():
            table[at], table[at + 1] = step.address, step.desc.ctypes.data
        makers = [pool.maker(shape, each.dtype) for shape, each in zip(shapes, self.outputs)]
        if self.saves:
            makers.append(pool.maker([saved_bytes], "uint8"))
        return _runner.Bound(
            table.tobytes(),
            len(self.inputs) + len(self.scalars),
            tuple(makers),
            np.array(spans, "int64").tobytes(),
            arena_bytes + max((step.scratch for step in steps.values()), default=0),
            arena_bytes,
            (steps, self.table.arrays),
        )
