"""An executable: all that a process needs to run a program, with no address and no live object."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from typing import NamedTuple

from sotjit.backends.native.target import Target


class Module(NamedTuple):
    """Object code, and the name of the one function that it exports."""

    name: str
    code: bytes


class Signature(NamedTuple):
    """How an executable is called: with its tensors and then its symbols, giving a tuple.

    `scalars` and `sizes` are Python expressions in the symbols. Kernels read the scalars from
    memory. The sizes are the arguments of the formulas.
    """

    tensors: int
    unused: frozenset[int]  # Anything may stand for these tensors.
    symbols: tuple[str, ...]
    scalars: tuple[str, ...]
    sizes: tuple[str, ...]
    output_dtypes: tuple[str, ...]
    numbers: frozenset[int]  # These outputs are Python numbers.
    written: frozenset[int] = frozenset()  # It updates these tensors.


class Relocations(NamedTuple):
    """The words of an executable that only the running process can fill in, as int64 arrays."""

    code: bytes  # Pairs: a word, and the module whose function's address it gets.
    numbers: bytes  # Pairs: a word, and the formula whose value it gets.
    addresses: bytes  # Words that hold the position of another word, or 0, and get its address.


@dataclass(frozen=True)
class Executable:
    """A compiled program as plain data: object code, descriptors, constants and a signature.

    `words` holds the launches and their descriptors, as `runtime/program.h` lays them out. If
    weights are frozen, `packer` is a second program, which takes the same tensors and returns one
    with the packed weights. That tensor is then this program's last input.

    Its loops and branches are launches that call one of `callees` (`codegen/calls.py` and
    `codegen/machine.py`).
    """

    target: Target
    signature: Signature
    modules: tuple[Module, ...]
    constants: bytes
    words: bytes
    formulas: bytes
    relocations: Relocations
    labels: tuple[str, ...]  # What each launch does, for profiles.
    packer: Executable | None = None
    callees: tuple[Executable, ...] = ()

    def to_bytes(self) -> bytes:
        return pickle.dumps(self)

    @staticmethod
    def from_bytes(data: bytes) -> Executable:
        """Load what this version's `to_bytes` wrote. It is machine code, so it must be trusted."""
        return pickle.loads(data)
