"""The op behind `nn.LSTM`, `nn.GRU` and `nn.SimpleRNN`, unrolled over a known number of steps."""

from __future__ import annotations

from collections.abc import Sequence

from sotjit.graph.dtypes import FLOATS
from sotjit.prims import build as p
from sotjit.prims.build import Expr
from sotjit.prims.lowerings.pointwise import relu
from sotjit.prims.lowerings.table import lowers

_MOST_CELLS = 256  # Compile time grows with the number of cells.


def _gates(x: Expr, count: int) -> list[Expr]:
    width = x.shape[-1] // count
    return [p.narrow(x, -1, k * width, width) for k in range(count)]


def _cell(mode: str, by_input: Expr, by_state: Expr, state: Sequence[Expr]) -> list[Expr]:
    if mode == "LSTM":
        enter, forget, new, show = map(Expr.__add__, _gates(by_input, 4), _gates(by_state, 4))
        memory = p.sigmoid(forget) * state[1] + p.sigmoid(enter) * p.tanh(new)
        return [p.sigmoid(show) * p.tanh(memory), memory]
    if mode == "GRU":
        xs, hs = _gates(by_input, 3), _gates(by_state, 3)
        new = p.tanh(xs[2] + p.sigmoid(xs[0] + hs[0]) * hs[2])
        return [(state[0] - new) * p.sigmoid(xs[1] + hs[1]) + new]
    return [(p.tanh if mode == "RNN_TANH" else relu)(by_input + by_state)]


@lowers("rnn", FLOATS)
def rnn(
    x: Expr,
    state: list[Expr],
    weights: list[Expr],
    lengths: None,
    bidirectional: bool,
    layers: int,
    mode: str,
) -> list[Expr | None]:
    """`weights` has two matrices for each layer and direction, and then their two biases."""
    steps, directions = x.shape[0], 1 + bidirectional
    p.require(isinstance(steps, int) and steps * layers * directions <= _MOST_CELLS)
    p.require(len({weight.tracked for weight in weights}) == 1)  # Eager has no rule for a mix.
    finals = []
    for layer in range(layers):
        sequences = []
        for k in range(layer * directions, (layer + 1) * directions):
            from_input, from_state = map(p.transposed, weights[2 * k : 2 * k + 2])
            input_bias, state_bias = weights[len(weights) // 2 + 2 * k :][:2]
            by_input = p.matmul(x, from_input) + input_bias
            now, outputs = [p.narrow(part, 0, k, 1) for part in state], {}
            for t in reversed(range(steps)) if k % directions else range(steps):
                by_state = p.matmul(now[0], from_state) + state_bias
                now = _cell(mode, p.narrow(by_input, 0, t, 1), by_state, now)
                outputs[t] = now[0]
            sequences.append(p.concat([outputs[t] for t in range(steps)], 0))
            finals.append(now)
        x = p.concat(sequences, -1)
    return [x, None, *(p.concat(parts, 0) for parts in zip(*finals))]
