"""Runs a program with frozen weights: what depends only on them is made once for each model."""

from __future__ import annotations

import abc
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from sotjit.backends.native.executable.data import Executable
from sotjit.backends.native.runtime import packed_weights
from sotjit.backends.native.runtime.loader import load
from sotjit.backends.native.runtime.packed_weights import PackedWeight
from sotjit.host import system
from sotjit.paddle_compat import patches
from sotjit.paddle_compat.ops import c_ops
from sotjit.prims.passes.conv_folding import LARGEST, SMALLEST

_WORTH_TRIMMING = 2**18  # Elements of derived weights.


class Folds(NamedTuple):
    """When folding weights into convolutions is exact, and what to run if it is not."""

    weights: Sequence[int]  # The folded kernels among the prologue's outputs.
    derived: int  # How many of those outputs the program takes.
    inputs: Sequence[int]  # The inputs that must be finite.
    build_unfolded: Callable[[], Executable]


class DerivedInputs(NamedTuple):
    """What a program takes before and after its graph's tensors: folded and packed weights."""

    leading: tuple[Any, ...]
    trailing: tuple[Any, ...]


class _ModelWeights(NamedTuple):
    derived: DerivedInputs | None  # None if its weights cannot be folded.
    watchers: dict[int, weakref.ref[Any]]  # By each parameter's id.


class WeightMemo(abc.ABC):
    """Keeps what is derived from each set of parameters, until one of them changes or dies."""

    def __init__(self, parameter_indices: Sequence[int]) -> None:
        self.parameter_indices = parameter_indices
        self.models: dict[tuple[int, ...], _ModelWeights] = {}
        _all.add(self)

    def derived_inputs(self, tensors: Sequence[Any]) -> DerivedInputs | None:
        """What comes of the parameters among `tensors`, or None if they cannot be folded."""
        key = tuple([id(tensors[k]) for k in self.parameter_indices])
        if (model := self.models.get(key)) is None:
            parameters = (tensors[k] for k in self.parameter_indices)
            watch = lambda x: weakref.ref(x, functools.partial(_forget, id(x)))
            watchers = {id(x): watch(x) for x in parameters}
            model = self.models.setdefault(key, _ModelWeights(self.derive(tensors), watchers))
        return model.derived

    @abc.abstractmethod
    def derive(self, tensors: Sequence[Any]) -> DerivedInputs | None: ...


class Frozen(WeightMemo):
    """A compiled segment with frozen weights.

    For each set of parameters it runs `prologue` and packs the matrices once, and then passes the
    results to every call of `program`.
    """

    def __init__(
        self,
        prologue: Executable,
        packs: Sequence[PackedWeight],
        program: Executable,
        parameter_indices: Sequence[int],
        folds: Folds | None,
    ) -> None:
        super().__init__(parameter_indices)
        self.packs, self.folds, self.finite = packs, folds, folds.inputs if folds else ()
        self.unfolded: Callable[..., Any] | None = None
        self.prologue, self.program = load(prologue), load(program)
        # Linked now, as the process may later be forbidden to make memory executable.
        self.recipes = [load(x.executable) for x in {x.name: x for x, _ in packs}.values()]
        self.packer = load(program.packer) if program.packer else None
        self.symbols = len(program.signature.symbols)
        self.executable, self.unused = program, program.signature.unused
        if not patches.is_applied(patches.PatchGroup.FREEZE):
            patches.watch_set_value(forget)

    def __call__(self, *args: Any) -> Any:
        tensors = args[: len(args) - self.symbols]
        derived = self.derived_inputs(tensors)
        if derived is None or (self.finite and not all(_is_finite(args[k]) for k in self.finite)):
            return self._run_unfolded(args)
        return self.program(*derived.leading, *tensors, *derived.trailing, *args[len(tensors) :])

    def _run_unfolded(self, args: Sequence[Any]) -> Any:
        assert self.folds
        self.unfolded = self.unfolded or load(self.folds.build_unfolded())
        return self.unfolded(*args)

    def derive(self, tensors: Sequence[Any]) -> DerivedInputs | None:
        parameters = [tensors[k] for k in self.parameter_indices]
        derived = self.prologue(*parameters)
        if self.folds:
            if not all(_is_in_range(derived[k]) for k in self.folds.weights):
                return None
            derived = derived[: self.folds.derived]
        packs = [
            (array.ctypes.data, array) for array in packed_weights.packed(self.packs, parameters)
        ]
        packed = self.packer(*derived, *packs, *tensors) if self.packer else ()
        kept = (None if k in self.unused else _pinned(x) for k, x in enumerate(derived))
        inputs = DerivedInputs((*kept, *packs), tuple(map(_pinned, packed)))
        if sum(x.size for x in derived) >= _WORTH_TRIMMING:
            del derived  # The folded weights that only their packed copies replace.
            system.trim_heap()
        return inputs


def _is_in_range(kernel: paddle.Tensor) -> bool:
    return bool(SMALLEST <= np.abs(kernel.numpy()).max(initial=0) <= LARGEST)


def _is_finite(tensor: paddle.Tensor) -> bool:
    """Whether a tensor's sum is finite: it has no NaN or infinity, and does not overflow."""
    return math.isfinite(c_ops.sum(tensor, [], None, False).item())


def _pinned(tensor: Any) -> tuple[int, Any]:
    """The (address, owner) pair in which the runner takes a private tensor unchecked."""
    return tensor.data_ptr(), tensor


_all: weakref.WeakSet[WeightMemo] = weakref.WeakSet()


def forget(parameter: Any) -> None:
    """Drop the packed and folded weights that were derived from a parameter."""
    packed_weights.forget(id(parameter))
    _forget(id(parameter))


def _forget(parameter_id: int, _: object = None, every: Iterable[WeightMemo] = _all) -> None:
    for memo in list(every):  # At exit, a parameter may outlive this module's globals.
        for key, model in list(memo.models.items()):
            if parameter_id in model.watchers:
                memo.models.pop(key, None)
