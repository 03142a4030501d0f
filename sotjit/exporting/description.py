"""Writes the constant structs of `standalone/model.h` as LLVM IR, for the linker to relocate.

So a library needs no parser and no loader, and a model's names are only ever bytes of data.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from sotjit.backends.native.executable.data import Executable, Module
from sotjit.backends.native.runtime.loader import labels_of
from sotjit.backends.native.runtime.registers import MOST_AXES, TYPES
from sotjit.exporting.builds import Build
from sotjit.exporting.sources import Source
from sotjit.saved.program import Slot, Spec

_OPEN = -1
_ESCAPES = [f"\\{byte:02X}" for byte in range(256)]


class _Symbol(NamedTuple):
    """A word for the address of a function or of other data."""

    name: str


_Word: TypeAlias = int | _Symbol


class Description:
    """The IR of a model's `description`, and the `modules` whose functions it names."""

    def __init__(self, source: Source, builds: Sequence[Build], header: bytes) -> None:
        self.modules: dict[str, Module] = {}
        self._globals: dict[str, _Symbol] = {}  # By their contents, so that equal ones are shared.
        program, unused = source.program, source.unused_inputs
        inputs = [(name, name not in unused, x) for name, x in program.inputs.items()]
        outputs = [(name, True, x) for name, x in program.outputs]
        words: list[_Word] = [len(inputs), len(outputs)]
        words += (self._specs(ports, program.specs) for ports in (inputs, outputs))
        words += self._bytes(header), self._list(map(self._build, builds))
        self._root = _array(words)

    @property
    def ir(self) -> str:
        lines = [f'declare hidden void @"{name}"()' for name in self.modules]
        lines += (f"@{x.name} = private constant {text}" for text, x in self._globals.items())
        return "\n".join([*lines, f"@description = hidden constant {self._root}"])

    def _specs(
        self, ports: Sequence[tuple[str, bool, Slot]], specs: Sequence[Spec | None]
    ) -> _Symbol:
        words: list[_Word] = []
        for name, is_used, slot in ports:
            words += [self._text(name), int(is_used), *_type(specs[slot.number])]
        return self._words(words)

    def _build(self, build: Build) -> _Symbol:
        sections = dict.fromkeys([*build.operands, *(x.section for x in build.preloads)])
        preloads: Iterable[Iterable[_Word]] = (
            (x.register, self._words(x.section), *_type(x.spec)) for x in build.preloads
        )
        exits: Iterable[Iterable[_Word]] = (
            (int(status), self._text(reason)) for status, reason in build.exits
        )
        return self._words(
            [
                self._text(build.target),
                self._program(build.executable),
                *map(self._records, (build.operands, preloads, exits, sections)),
                build.register_count,
                self._list(build.inputs),
                self._list(build.outputs),
            ]
        )

    def _program(self, executable: Executable) -> _Symbol:
        """A `Program` of `runtime/program.h`."""
        code, numbers, addresses = executable.relocations
        words: list[_Word] = [*array("q", executable.words)]
        pairs = array("q", code)
        for position, number in zip(pairs[::2], pairs[1::2]):
            module = executable.modules[number]
            self.modules[module.name], words[position] = module, _Symbol(module.name)
        return self._words(
            [
                self._words(words),
                *map(self._bytes, (executable.formulas, numbers, addresses)),
                self._words(map(self._program, executable.callees)),
                self._bytes(executable.constants),
                len(words),
                len(executable.formulas) // 32,
                len(numbers) // 16,
                len(addresses) // 8,
                len(executable.callees),
                len(executable.signature.sizes),
                len(labels_of(executable)),
            ]
        )

    def _records(self, rows: Iterable[Iterable[_Word]]) -> _Symbol:
        return self._list(map(self._words, rows))

    def _list(self, items: Iterable[_Word]) -> _Symbol:
        words = [*items]
        return self._words([len(words), *words])

    def _words(self, words: Iterable[_Word]) -> _Symbol:
        return self._global(_array([*words]))

    def _text(self, text: str) -> _Symbol:
        return self._bytes(text.encode(errors="replace").replace(b"\0", b"?") + b"\0")

    def _bytes(self, data: bytes) -> _Symbol:
        escaped = "".join(map(_ESCAPES.__getitem__, data))
        return self._global(f'[{len(data)} x i8] c"{escaped}", align 64')

    def _global(self, text: str) -> _Symbol:
        return self._globals.setdefault(text, _Symbol(f"data{len(self._globals)}"))


def _array(words: Sequence[_Word]) -> str:
    items = (
        f'i64 ptrtoint (ptr @"{x.name}" to i64)' if isinstance(x, _Symbol) else f"i64 {x}"
        for x in words
    )
    return f"[{len(words)} x i64] [{', '.join(items)}], align 8"


def _type(spec: Spec | None) -> list[int]:
    """The words of a dtype, a rank and a shape. The header numbers the dtypes from 1."""
    assert spec
    shape = [_OPEN if n is None else n for n in spec.shape]
    return [[*TYPES].index(spec.dtype) + 1, len(shape), *shape, *[0] * (MOST_AXES - len(shape))]
