"""What L-BFGS remembers between iterations, kept in step with the optimizer's `state`."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle

from sotjit.lbfgs import two_loop
from sotjit.lbfgs.vectors import FlatParameters, Scalar, Vector, dot, is_plain_tensor, scalar_tensor
from sotjit.paddle_compat import tensors
from sotjit.paddle_compat.ops import c_ops
from sotjit.paddle_compat.zero_copy import owner_of

_HISTORY = "old_yk", "old_sk", "ro"
_LEAST_CURVATURE = 1e-10  # A step with less is not remembered.


class Memory:
    """The history of steps, and the last iteration's direction, step length and gradient.

    As in Paddle, the state's lists and its previous gradient change in place, and its other entries
    when the step ends.
    """

    def __init__(self, state: dict[str, Any], flat: FlatParameters, capacity: int) -> None:
        self.state, self.flat, self.capacity = state, flat, capacity
        self.lists: list[list[paddle.Tensor]] = [[], [], []]
        self.rows: list[paddle.Tensor] = []  # The same tensors by step, out of a closure's reach.
        self.previous: paddle.Tensor | None = None
        self.coefficients: Vector | None = None
        self.scratch: list[paddle.Tensor | None] = []  # The state's list for the coefficients.
        self.length: Scalar = 0
        self.scale: Scalar = 1.0
        self.direction = self.gradient = np.empty(0)

    def load(self) -> bool:
        """Read the state. Returns False if it is not as a step of these parameters leaves it."""
        state, flat = self.state, self.flat
        vector, dtype = [flat.size], flat.dtype
        if state.get("n_iter", 0) == 0:
            return not state.keys() & {"prev_flat_grad", "al"}
        self.lists = lists = [state.get(name, ()) for name in _HISTORY]
        if any(type(each) is not list or len(each) != len(lists[0]) for each in lists):
            return False
        scratch = state.get("al", [None] * self.capacity)
        if type(scratch) is not list or not len(lists[0]) <= self.capacity <= len(scratch):
            return False
        direction, previous = state.get("d"), state.get("prev_flat_grad")
        length, scale = state.get("alpha"), state.get("H_diag")
        is_number = type(length) in (int, float)
        scalars = [*lists[2], scale, *([] if is_number else [length])]
        if not all(
            is_plain_tensor(x, vector, dtype) for x in (*lists[0], *lists[1], direction, previous)
        ):
            return False
        if not all(is_plain_tensor(x, [], dtype) for x in scalars):
            return False
        assert direction is not None and previous is not None
        self.rows = [x for row in zip(*lists) for x in row]
        self.direction, self.gradient, self.previous = direction.numpy(), previous.numpy(), previous
        self.length = length if is_number else tensors.only_element(length)[()]
        self.scale = tensors.only_element(scale)[()]
        return True

    def next_direction(self, gradient: Vector, is_first: bool) -> Vector:
        """Remember the iteration that has led to `gradient`, and return the next direction."""
        direction = -gradient
        if not is_first:
            self._remember(gradient - self.gradient, self.direction * self.flat.real(self.length))
            self.scratch = self.state.setdefault("al", [None] * self.capacity)
            addresses = list(map(paddle.Tensor.data_ptr, self.rows))
            self.coefficients = two_loop.multiply(direction, addresses, self.scale)
        self.direction, self.gradient = direction, gradient
        if self.previous is None:
            self.previous = owner_of(gradient.copy())
        else:
            c_ops.assign_out_(owner_of(gradient), self.previous)
        return direction

    def _remember(self, change: Vector, step: Vector) -> None:
        curvature = dot(change, step)
        if not curvature > _LEAST_CURVATURE:
            return
        if len(self.rows) == 3 * self.capacity:
            for each in self.lists:
                del each[:1]
            del self.rows[:3]
        row = owner_of(change), owner_of(step), scalar_tensor(1.0 / curvature, self.flat.dtype)
        for each, tensor in zip(self.lists, row):
            each.append(tensor)
        self.rows += row
        self.scale = curvature / dot(change, change)

    def store_coefficients(self) -> None:
        if self.coefficients is not None and (count := len(self.coefficients)):
            self.scratch[:count] = c_ops.unstack(owner_of(self.coefficients), 0, count)

    def store(self, previous_loss: float) -> None:
        state, dtype, length = self.state, self.flat.dtype, self.length
        state["d"] = owner_of(self.direction)
        state["alpha"] = scalar_tensor(length, dtype) if isinstance(length, np.generic) else length
        state.update(zip(_HISTORY, self.lists))
        state["H_diag"] = scalar_tensor(self.scale, dtype)
        state["prev_flat_grad"], state["prev_loss"] = self.previous, previous_loss
