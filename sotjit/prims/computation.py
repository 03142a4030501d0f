"""`Computation`, a segment as primitives, which each pass takes and returns."""

from __future__ import annotations

import collections
from collections.abc import Container, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar

from sotjit.graph.ir import Var
from sotjit.prims import traversal
from sotjit.prims.build import Expr
from sotjit.prims.rewriting import RewriteRule, rewrite
from sotjit.prims.traversal import Edges, reachable

Value = TypeVar("Value", Var, Expr)


class Coupling(NamedTuple, Generic[Value]):
    """The operands of an op that eager's double backward gives a gradient, if only of zeros."""

    operands: Sequence[Value]
    is_certain: bool  # If False, only when the first backward pass gave each operand a gradient.
    fills_zeros: bool  # Whether it computes those zeros from the gradient of the op's result.


class Differentiable(NamedTuple):
    """A gradient boundary's value and gradients from before `simplify` dropped their markers.

    Passes leave these alone, so that they can be differentiated again.
    """

    result: Expr
    values: Mapping[Var, Expr]


class Gradients(NamedTuple):
    """The backward pass of one gradient boundary, whose own gradient is the input `seed`."""

    seed: Expr
    values: Mapping[Var, Expr]  # The gradient of each input and earlier boundary.
    differentiable: Differentiable


class Lineage(NamedTuple):
    """Maps a computation's values from before optimisation to what the passes made of them."""

    simplified: Mapping[Expr, Expr]  # From each original value to its form after `simplify`.
    final: Mapping[Expr, Expr]  # From each simplified value to its current form.


@dataclass(frozen=True)
class Computation:
    """A segment as primitives: its forward pass, and a backward pass for each gradient boundary.

    Every gradient boundary is one of the `outputs`.
    """

    inputs: Mapping[Var, Expr]
    values: Mapping[Var, Expr]  # The last value of each tensor that is still computed.
    outputs: Sequence[Var]
    updated: Sequence[Var] = ()  # The inputs that get new contents.
    checks: Sequence[Expr] = ()
    # For each gradient boundary, in program order, the tensors that eager's backward pass reads.
    saved_tensors: Mapping[Var, Set[Var]] = field(default_factory=dict)
    parameters: Set[Var] = frozenset()  # The inputs that are a model's weights.
    frozen: bool = False  # The parameters never change, and there is no gradient.
    half_dtype: str | None = None  # What the values that are marked `half` are stored in.
    weight_format: str = "fp32"  # The storage format of frozen weight matrices.
    weight_bytes: int = 0  # Of the whole graph's matrices, rounded up to a power of two.
    # With `precision="int8"`, the side of the largest unstrided window that gains from it. Else 0.
    int8_window: int = 0
    couplings: Mapping[Var, Coupling[Var]] = field(default_factory=dict)  # By the op's result.

    # Passes fill in these.
    gradients: Mapping[Var, Gradients] = field(default_factory=dict)
    # Maps each input and boundary, as a value in the `differentiable` gradients, to its tensor.
    names: Mapping[Expr, Var] = field(default_factory=dict)
    # The `couplings`, in terms of those same values.
    coupled: Mapping[Expr, Coupling[Expr]] = field(default_factory=dict)
    lineage: Lineage = field(default_factory=lambda: Lineage({}, {}))  # If there are gradients.
    # Inputs added by freezing, each with the expression that computes it from the parameters.
    derived: Mapping[Expr, Expr] = field(default_factory=dict)
    # Values that must be in range for weights' folds to be valid. If not, `unfolded` runs.
    fold_guards: Sequence[Expr] = ()
    unfolded: Computation | None = None

    @property
    def output_values(self) -> list[Expr]:
        return [self.values[var] for var in self.outputs]

    @property
    def updates(self) -> list[tuple[Expr, Expr]]:
        return [(self.inputs[var], self.values[var]) for var in self.updated]

    @property
    def forward(self) -> list[Expr]:
        return [*self.output_values, *(self.values[var] for var in self.updated), *self.checks]

    @property
    def backward(self) -> list[Expr]:
        return [value for each in self.gradients.values() for value in each.values.values()]

    @property
    def results(self) -> list[Expr]:
        return self.forward + self.backward

    @property
    def weights(self) -> list[Expr]:
        return [value for var, value in self.inputs.items() if var in self.parameters]

    def uses(self) -> collections.Counter[Expr]:
        """How often each value is used, as another's argument or as a result of the computation."""
        arguments = (arg for value in reachable(self.results) for arg in value.args)
        return collections.Counter([*arguments, *self.results])

    def guarded(self, folded: Computation, guards: Sequence[Expr]) -> Computation:
        """`folded`, which stands for this computation only if `guards` are in range."""
        if not guards:
            return folded
        return replace(
            folded, fold_guards=[*self.fold_guards, *guards], unfolded=self.unfolded or self
        )

    def rewritten(
        self,
        rule: RewriteRule,
        known: Container[Expr] = (),
        edges: Edges[Expr] = traversal.arguments,
    ) -> Computation:
        """A copy with a rewrite rule applied to each value, and dead code dropped."""
        new = rewrite(self.results, rule, known, edges)
        return replace(
            self,
            values={var: new[value] for var, value in self.values.items() if value in new},
            checks=list(dict.fromkeys(new[check] for check in self.checks)),
            lineage=self.lineage._replace(
                final={x: new[value] for x, value in self.lineage.final.items() if value in new}
            ),
            gradients={
                boundary: each._replace(values={var: new[g] for var, g in each.values.items()})
                for boundary, each in self.gradients.items()
            },
        )
