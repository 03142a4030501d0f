"""The pointwise arithmetic of one time step of an LSTM, GRU or simple RNN, and of its gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from sotjit.backends.native.llvm.irbuilder import Register
from sotjit.backends.native.llvm.vmath import sigmoid, tanh
from sotjit.prims.attributes import CellMode

CellVectors: TypeAlias = Sequence[Register]


class CellRules(NamedTuple):
    """The forward and backward formulas of one kind of recurrent cell, on vector registers.

    `attributes.Cell` says how many vectors each of their arguments and results has.
    """

    # (the gates' input terms, their hidden terms, state) -> the next state, and then residuals.
    forward: Callable[[CellVectors, CellVectors, CellVectors], CellVectors]
    # (the next state's gradient, state, what `forward` gave) -> the gates' gradients, and the part
    # of the state's gradient that does not go through the weight.
    backward: Callable[
        [CellVectors, CellVectors, CellVectors], tuple[CellVectors, Sequence[Register | float]]
    ]


def _sigmoid_grad(g: Register, result: Register) -> Register:
    return g * result * (1 - result)


def _tanh_grad(g: Register, result: Register) -> Register:
    return g * (1 - result * result)


def _relu_grad(g: Register, result: Register) -> Register:
    return g * (result > 0).select(g.function.constant(g.type, 1), 0)


def _relu(x: Register) -> Register:
    return (x > 0).select(x, 0)


def _lstm(input_terms: CellVectors, hidden_terms: CellVectors, state: CellVectors) -> CellVectors:
    activations = sigmoid, sigmoid, tanh, sigmoid
    input_gate, forget_gate, candidate, output_gate = (
        each(x + h) for each, x, h in zip(activations, input_terms, hidden_terms)
    )
    cell_state = forget_gate * state[1] + input_gate * candidate
    return (
        output_gate * tanh(cell_state),
        cell_state,
        input_gate,
        forget_gate,
        candidate,
        output_gate,
    )


def _lstm_backward(
    state_grads: CellVectors, state: CellVectors, outputs: CellVectors
) -> tuple[CellVectors, list[Register | float]]:
    _, cell_state, input_gate, forget_gate, candidate, output_gate = outputs
    squashed = tanh(cell_state)
    g = state_grads[1] + _tanh_grad(state_grads[0] * output_gate, squashed)
    grads = (
        _sigmoid_grad(g * candidate, input_gate),
        _sigmoid_grad(g * state[1], forget_gate),
        _tanh_grad(g * input_gate, candidate),
        _sigmoid_grad(state_grads[0] * squashed, output_gate),
    )
    return grads, [0, g * forget_gate]


def _gru(input_terms: CellVectors, hidden_terms: CellVectors, state: CellVectors) -> CellVectors:
    reset, update = (
        sigmoid(input_terms[0] + hidden_terms[0]),
        sigmoid(input_terms[1] + hidden_terms[1]),
    )
    candidate = tanh(input_terms[2] + reset * hidden_terms[2])
    return (state[0] - candidate) * update + candidate, reset, update, candidate, hidden_terms[2]


def _gru_backward(
    state_grads: CellVectors, state: CellVectors, outputs: CellVectors
) -> tuple[CellVectors, CellVectors]:
    _, reset, update, candidate, hidden_term = outputs
    candidate_grad = _tanh_grad(state_grads[0] * (1 - update), candidate)
    gate_grads = (
        _sigmoid_grad(candidate_grad * hidden_term, reset),
        _sigmoid_grad(state_grads[0] * (state[0] - candidate), update),
    )
    grads = *gate_grads, candidate_grad, *gate_grads, candidate_grad * reset
    return grads, [state_grads[0] * update]


def _simple(
    activation: Callable[[Register], Register],
    activation_grad: Callable[[Register, Register], Register],
) -> CellRules:
    return CellRules(
        lambda input_terms, hidden_terms, state: [activation(input_terms[0] + hidden_terms[0])],
        lambda state_grads, state, outputs: ([activation_grad(state_grads[0], outputs[0])], [0]),
    )


RULES: dict[CellMode, CellRules] = {
    "LSTM": CellRules(_lstm, _lstm_backward),
    "GRU": CellRules(_gru, _gru_backward),
    "RNN_TANH": _simple(tanh, _tanh_grad),
    "RNN_RELU": _simple(_relu, _relu_grad),
}
