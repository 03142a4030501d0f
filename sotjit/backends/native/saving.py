"""What a computation's forward pass has in memory, and what of that it saves for the gradients."""

from __future__ import annotations

from typing import NamedTuple

from sotjit.backends.native.schedule import fusion
from sotjit.prims import build as p
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation


class Stored(NamedTuple):
    roots: set[Expr]
    saved: set[Expr]  # The backward passes start from these, and from the inputs that eager keeps.


def stored_by(computation: Computation) -> Stored:
    results, inputs = computation.forward, computation.inputs
    values = p.reachable([*results, *inputs.values()])
    roots = fusion.choose_roots(values, map(p.viewed, map(p.under_reshapes, results)), ())
    known = set(values)
    needed = known.intersection(p.reachable(computation.backward, known))
    kept = set().union(*computation.kept.values())
    free = {value for var, value in inputs.items() if var in kept}
    saved = fusion.choose_saved(needed, roots, free, free.intersection(computation.weights))
    return Stored(roots, saved - free)
