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
    """A program is called with its tensors and then its symbols, and gives a tuple of tensors.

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


class Relocations(NamedTuple):
    """The words that only the running process can fill in. Each field is an array of int64."""

    code: bytes  # Pairs: a word, and the module whose function's address it gets.
    numbers: bytes  # Pairs: a word, and the formula whose value it gets.
    addresses: bytes  # Words that hold the position of another word, or 0, and get its address.


@dataclass(frozen=True)
class Executable:
    """`words` holds the steps and their descriptors, as `runtime/program.h` lays them out.

    Where weights are frozen, `packer` takes the same tensors and gives one that holds the weights
    in the form that the kernels like best. That tensor is then this program's last one.
    """

    target: Target
    signature: Signature
    modules: tuple[Module, ...]
    constants: bytes
    words: bytes
    formulas: bytes
    relocations: Relocations
    labels: tuple[str, ...]  # What each step does, in words.
    packer: Executable | None = None

    def to_bytes(self) -> bytes:
        return pickle.dumps(self)

    @staticmethod
    def from_bytes(data: bytes) -> Executable:
        """Only for bytes that this version wrote and nobody changed: they hold machine code."""
        return pickle.loads(data)
