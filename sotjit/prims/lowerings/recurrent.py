"""Lowers the op behind `nn.LSTM`, `nn.GRU` and `nn.SimpleRNN` to a loop per layer and direction.

Only what depends on the previous time step is in the loop. The other products cover all time steps
at once.
"""

from __future__ import annotations

from collections.abc import Callable

from sotjit.graph.dtypes import FLOATS
from sotjit.graph.sizes import Size
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Cell, CellMode
from sotjit.prims.build import Expr
from sotjit.prims.lowerings.registry import lowers


def _active(lengths: Expr, steps: Size, backwards: bool, dtype: str) -> Expr:
    """The mask of a padded batch: 1 at time 0 and after each time step within a row's length."""
    ends = p.reshape(p.cast(lengths, "int64"), (*lengths.shape, 1))
    time = p.iota((steps + 1, *ends.shape), 0)
    return p.cast(time.equals(0) | (time + ends > steps if backwards else time <= ends), dtype)


def _outputs(states: Expr, start: int, steps: Size, *active: Expr) -> Expr:
    """The hidden states of `steps` time steps from `start`, with zeros where a row is padding.

    Paddle's gradient also reads these masked values in place of the states.
    """
    hidden, *masks = (p.narrow(x, 0, start, steps) for x in (states, *active))
    return hidden * masks[0] if masks else hidden


def _states(
    cell: Cell, by_input: Expr, weight: Expr, bias: Expr, first: Expr, *active: Expr
) -> Expr:
    """Run one layer in one direction, as a `recur` primitive with its gradient rule.

    Returns the hidden state before each time step, followed by all parts of the final state.
    """
    (steps, batch, gates), hidden = by_input.shape, first.shape[-1]
    # The first product is an ordinary one, as it is often constant and its gradient seldom needed.
    matrix = p.transposed(p.detach(weight))
    first_terms = p.matmul(p.reshape(p.narrow(first, 0, 0, 1), (batch, hidden)), matrix)
    inputs = by_input, weight, bias, first, first_terms
    planes = cell.states + cell.residuals if any(x.tracked for x in inputs) else 1
    args = map(p.detach, (by_input, matrix, bias, first, first_terms, *active))
    shape = steps + cell.states, batch, hidden
    history = Expr(prims.RECUR, args, (planes, *shape), first.dtype, cell)
    states = p.reshape(p.narrow(history, 0, 0, 1), shape)

    def gradient(g: Expr) -> list[Expr]:
        shape = steps + 1, batch, cell.gate_gradients * hidden
        found = Expr(prims.RECUR_GRAD, (g, weight, history, *active), shape, g.dtype, cell)
        gate_gradients = p.narrow(found, 0, 1, steps)
        of_state = p.narrow(gate_gradients, -1, (cell.gate_gradients - cell.gates) * hidden, gates)
        of_first = p.narrow(p.narrow(found, 0, 0, 1), -1, 0, cell.states * hidden)
        before = p.reshape(_outputs(states, 0, steps, *active), (steps * batch, hidden))
        return [
            p.narrow(gate_gradients, -1, 0, gates),
            p.matmul(p.transposed(p.reshape(of_state, (steps * batch, gates))), before),
            p.reshape(p.reduce(prims.SUM, of_state, (0, 1)), bias.shape),
            p.move_axis(p.reshape(of_first, (batch, cell.states, hidden)), 1, 0),
            p.reshape(p.narrow(of_state, 0, 0, 1), first_terms.shape),
        ]

    return p.custom(states, inputs, gradient)


def _in_order(x: Expr, backwards: bool) -> Expr:
    return p.narrow(x, 0, x.shape[0] - 1, x.shape[0], -1) if backwards else x


def _dropout(mask: Expr, rate: float) -> Callable[[Expr], Expr]:
    """The dropout between recurrent layers. It multiplies by the mask, so a dropped NaN stays."""
    kept = 1 - p.const(0 if rate == 1 else rate, "float32")
    return lambda x: x * p.cast(mask, x.dtype) / p.cast(kept, x.dtype)


def _layers(
    x: Expr,
    state: list[Expr],
    weights: list[Expr],
    lengths: Expr | None,
    bidirectional: bool,
    layers: int,
    mode: CellMode,
    between: Callable[[Expr], Expr],
) -> list[Expr | None]:
    """Lower a stack of recurrent layers, applying `between` from each layer to the next.

    `weights` has two matrices for each layer and direction, and then all their biases.
    """
    p.require(len({weight.tracked for weight in weights}) == 1)  # Eager has no rule for a mix.
    steps, directions, finals = x.shape[0], 1 + bidirectional, []
    for layer in range(layers):
        x, sequences = between(x) if layer else x, []
        for k in range(layer * directions, (layer + 1) * directions):
            from_input, from_state = weights[2 * k : 2 * k + 2]
            input_bias, state_bias = weights[len(weights) // 2 + 2 * k :][:2]
            backwards = k % directions == 1
            active = [_active(lengths, steps, backwards, x.dtype)] if lengths else []
            by_input = p.matmul(_in_order(x, backwards), p.transposed(from_input)) + input_bias
            first = p.concat([p.narrow(part, 0, k, 1) for part in state], 0)
            states = _states(Cell(mode), by_input, from_state, state_bias, first, *active)
            sequences.append(_in_order(_outputs(states, 1, steps, *active), backwards))
            finals.append([p.narrow(states, 0, steps + part, 1) for part in range(len(state))])
        x = p.concat(sequences, -1)
    return [x, None, *(p.concat(parts, 0) for parts in zip(*finals))]


@lowers("rnn", FLOATS)
def rnn(
    x: Expr,
    state: list[Expr],
    weights: list[Expr],
    lengths: Expr | None,
    bidirectional: bool,
    layers: int,
    mode: CellMode,
) -> list[Expr | None]:
    """Lower `rnn` without dropout. With dropout, the backend uses a mask and `rnn_with_mask`."""
    return _layers(x, state, weights, lengths, bidirectional, layers, mode, lambda y: y)


@lowers("rnn_with_mask", FLOATS)
def rnn_with_mask(
    x: Expr,
    state: list[Expr],
    weights: list[Expr],
    lengths: Expr | None,
    bidirectional: bool,
    layers: int,
    mode: CellMode,
    mask: Expr,
    p: float,
) -> list[Expr | None]:
    return _layers(x, state, weights, lengths, bidirectional, layers, mode, _dropout(mask, p))
