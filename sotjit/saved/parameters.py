"""Lets a frozen model follow changes to its `parameters()`.

Paddle leaves no mark on a tensor that an optimizer, `copy_` or NumPy has written, so only its
contents tell. The user therefore gets copies of the weights, and each call first compares the two.
A copy that differs becomes the new weight, and what was derived from the old one dies with it.

That costs a pass over the weights, so it lasts only while the user can reach a copy:

    count = sum(x.size for x in model.parameters())
    model(x)  # Compares, finds that nothing holds the copies, and frees them.
    model(x)  # Compares nothing.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable

import numpy as np
import paddle

from sotjit.host import locks
from sotjit.paddle_compat.tensors import Parameter, share_data_to
from sotjit.paddle_compat.zero_copy import array_on, owner_of
from sotjit.saved.engine import Engine

_CPU = paddle.CPUPlace()
_LOCK = locks.fork_safe_lock()


class _Loan:
    """The Parameter that users get for one weight.

    While they can reach it, it has a copy of the weight's data, and otherwise it shares the
    weight's memory.
    """

    def __init__(self, number: int) -> None:
        self.number = number  # Of the weight's slot.
        self.parameter = Parameter([0], "float32", trainable=False)
        self._own_references = sys.getrefcount(self.parameter)
        self._copy: weakref.ref[np.ndarray] | None = None  # Each view of the Parameter holds it.

    @property
    def is_lent(self) -> bool:
        return self._copy is not None

    def lend(self, weight: paddle.Tensor) -> None:
        self._move_to(weight.numpy())

    def _move_to(self, copy: np.ndarray) -> None:
        share_data_to(owner_of(copy), self.parameter)
        self._copy = weakref.ref(copy)

    def end_if_unreachable(self, weight: paddle.Tensor) -> None:
        assert self._copy
        if sys.getrefcount(self.parameter) > self._own_references:
            return
        # After `parameter.data = other`, there is no telling who holds its memory.
        if (copy := self._copy()) is None or copy.ctypes.data != self.parameter.data_ptr():
            return
        if list(copy.shape) != list(weight.shape) or not self.parameter.is_contiguous():
            return
        del copy  # Whatever still holds it after the next line is a view.
        share_data_to(weight, self.parameter)
        if (viewed := self._copy()) is None:
            self._copy = None
        else:
            self._move_to(viewed)


class Parameters:
    """Hands out a model's weights as Parameters, and calls `on_change` when they change."""

    def __init__(self, engine: Engine, on_change: Callable[[], None]) -> None:
        self._engine, self._on_change = engine, on_change
        self._loans: list[_Loan] = []
        self.are_lent = False

    def lend(self) -> list[paddle.Tensor]:
        with _LOCK:
            slots = self._engine.program.weights.values()
            self._loans = self._loans or [_Loan(slot.number) for slot in slots]
            for loan in self._loans:
                if not loan.is_lent:
                    loan.lend(self._engine.start[loan.number])
            self.are_lent = True
            return [loan.parameter for loan in self._loans]

    def synchronize(self) -> None:
        """Take over all changes that the user has made to the Parameters.

        A changed weight gets a new tensor, as another thread may be running on the old one.
        """
        weights, is_changed, is_retyped = self._engine.start, False, False
        with _LOCK:
            for loan in self._loans:
                if not loan.is_lent:
                    continue
                fits = _same_type(loan.parameter, weights[loan.number])
                if not (fits and _same_bytes(loan.parameter, weights[loan.number])):
                    self._engine.set_weight(
                        loan.number, paddle.to_tensor(loan.parameter.numpy(), place=_CPU)
                    )
                    is_changed, is_retyped = True, is_retyped or not fits
                loan.end_if_unreachable(weights[loan.number])
            self.are_lent = any(loan.is_lent for loan in self._loans)
        if is_retyped:
            self._engine.forget()
        if is_changed:
            self._on_change()


def _same_type(first: paddle.Tensor, second: paddle.Tensor) -> bool:
    return first.dtype == second.dtype and first.shape == second.shape


def _same_bytes(parameter: paddle.Tensor, weight: paddle.Tensor) -> bool:
    """Whether two tensors have the same bits. `==` would be wrong for NaN and for -0.0."""
    dense = parameter if parameter.is_contiguous() else parameter.detach().contiguous()
    return not weight.size or np.array_equal(_words(dense), _words(weight))


def _words(tensor: paddle.Tensor) -> np.ndarray:
    """The memory of a contiguous tensor, as the widest integers that fill it."""
    memory = array_on(tensor).reshape(-1)
    return memory.view(f"u{math.gcd(memory.nbytes, 8)}")
