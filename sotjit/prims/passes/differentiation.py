"""Adds a backward pass to a computation for each of its gradient boundaries.

Paddle's autograd sees each boundary as one node. So its backward pass starts from a new input, the
seed, and stops at the computation's inputs and at earlier boundaries. The forward pass

    y = grad_boundary(exp(x))
    z = grad_boundary(y * w)

gains two backward passes, which Paddle's autograd chains together:

    backward(d_z):  d_y = d_z * w;  d_w = d_z * y
    backward(d_y):  d_x = d_y * exp(x)
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from sotjit.prims import autodiff
from sotjit.prims import build as p
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation, Coupling, Differentiable, Gradients


def add_gradients(computation: Computation) -> Computation:
    boundaries = {computation.values[var]: var for var in computation.saved_tensors}
    names = {value: var for var, value in computation.inputs.items()} | boundaries
    gradients = {}
    for boundary, var in boundaries.items():
        result, seed = boundary.args[0], p.parameter(boundary.shape, boundary.dtype, tracked=True)
        found = autodiff.differentiate({result: seed}, names, names)
        autodiff.keep_from_forward(found.values(), seed)
        values = {names[x]: gradient for x, gradient in found.items()}
        gradients[var] = Gradients(seed, values, Differentiable(result, values))
    coupled, now = {}, computation.values
    for var, (operands, is_certain, fills_zeros) in computation.couplings.items():
        if all(x in now for x in (var, *operands)):
            coupled[_inside(now[var], boundaries)] = Coupling(
                [now[x] for x in operands], is_certain, fills_zeros
            )
    return replace(computation, gradients=gradients, names=names, coupled=coupled)


def _inside(value: Expr, boundaries: Container[Expr]) -> Expr:
    """The value under any gradient boundary and reshape, which all of its op's gradients cross."""
    return p.under_reshapes(value.args[0] if value in boundaries else value)
