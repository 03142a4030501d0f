"""Adds a backward pass for each gradient boundary."""

from __future__ import annotations

from dataclasses import replace

from sotjit.prims import autodiff
from sotjit.prims import build as p
from sotjit.prims.computation import Computation, Gradients


def add_gradients(computation: Computation) -> Computation:
    boundaries = {computation.values[var]: var for var in computation.kept}
    names = {value: var for var, value in computation.inputs.items()} | boundaries
    gradients = {}
    for boundary, var in boundaries.items():
        seed = p.parameter(boundary.shape, boundary.dtype, tracked=True)
        found = autodiff.differentiate(boundary.args[0], seed)
        gradients[var] = Gradients(seed, {names[x]: g for x, g in found.items()}, [*found.values()])
    return replace(computation, gradients=gradients, names=names)
