"""The arithmetic of one step of each recurrent cell, and of its gradient, on vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from sotjit.backends.native.llvm.irbuilder import Register
from sotjit.backends.native.llvm.vmath import sigmoid, tanh
from sotjit.prims.attributes import CellMode

CellVectors: TypeAlias = Sequence[Register]


class Rules(NamedTuple):
    """`attributes.Cell` says how many states, gates, notes and slopes there are."""

    # From the gates' terms by the input and by the state, and the state, to the next and the notes.
    forward: Callable[[CellVectors, CellVectors, CellVectors], CellVectors]
    # From the next state's gradient, the state and what `forward` gave, to the slopes and to the
    # part of the state's gradient that does not go through the weight.
    backward: Callable[
        [CellVectors, CellVectors, CellVectors], tuple[CellVectors, Sequence[Register | float]]
    ]


def _through_sigmoid(g: Register, result: Register) -> Register:
    return g * result * (1 - result)


def _through_tanh(g: Register, result: Register) -> Register:
    return g * (1 - result * result)


def _through_relu(g: Register, result: Register) -> Register:
    return g * (result > 0).select(g.function.constant(g.type, 1), 0)


def _relu(x: Register) -> Register:
    return (x > 0).select(x, 0)


def _lstm(xs: CellVectors, hs: CellVectors, state: CellVectors) -> CellVectors:
    activations = sigmoid, sigmoid, tanh, sigmoid
    enter, forget, new, show = (each(x + h) for each, x, h in zip(activations, xs, hs))
    memory = forget * state[1] + enter * new
    return show * tanh(memory), memory, enter, forget, new, show


def _lstm_backward(
    gs: CellVectors, state: CellVectors, made: CellVectors
) -> tuple[CellVectors, list[Register | float]]:
    _, memory, enter, forget, new, show = made
    shown = tanh(memory)
    g = gs[1] + _through_tanh(gs[0] * show, shown)
    slopes = (
        _through_sigmoid(g * new, enter),
        _through_sigmoid(g * state[1], forget),
        _through_tanh(g * enter, new),
        _through_sigmoid(gs[0] * shown, show),
    )
    return slopes, [0, g * forget]


def _gru(xs: CellVectors, hs: CellVectors, state: CellVectors) -> CellVectors:
    reset, keep = sigmoid(xs[0] + hs[0]), sigmoid(xs[1] + hs[1])
    new = tanh(xs[2] + reset * hs[2])
    return (state[0] - new) * keep + new, reset, keep, new, hs[2]


def _gru_backward(
    gs: CellVectors, state: CellVectors, made: CellVectors
) -> tuple[CellVectors, CellVectors]:
    _, reset, keep, new, recalled = made
    of_new = _through_tanh(gs[0] * (1 - keep), new)
    of_gates = (
        _through_sigmoid(of_new * recalled, reset),
        _through_sigmoid(gs[0] * (state[0] - new), keep),
    )
    return (*of_gates, of_new, *of_gates, of_new * reset), [gs[0] * keep]


def _simple(
    activation: Callable[[Register], Register], through: Callable[[Register, Register], Register]
) -> Rules:
    return Rules(
        lambda xs, hs, state: [activation(xs[0] + hs[0])],
        lambda gs, state, made: ([through(gs[0], made[0])], [0]),
    )


RULES: dict[CellMode, Rules] = {
    "LSTM": Rules(_lstm, _lstm_backward),
    "GRU": Rules(_gru, _gru_backward),
    "RNN_TANH": _simple(tanh, _through_tanh),
    "RNN_RELU": _simple(_relu, _through_relu),
}
