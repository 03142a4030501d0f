"""A graph as primitives: what each pass takes and gives."""

from __future__ import annotations

import collections
from collections.abc import Container, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar

from sotjit.graph.ir import Var
from sotjit.prims import build as p
from sotjit.prims.build import Edges, Expr
from sotjit.prims.rewriting import RewriteRule, rewrite

Value = TypeVar("Value", Var, Expr)


class Coupling(NamedTuple, Generic[Value]):
    """The operands of an op that eager's second backward pass reaches, if only with zeros."""

    operands: Sequence[Value]
    is_certain: bool  # Otherwise only if the first pass has given each of them a gradient.


class Differentiable(NamedTuple):
    """A boundary's value and gradients with their markers, which passes leave alone."""

    result: Expr
    values: Mapping[Var, Expr]


class Gradients(NamedTuple):
    """The backward pass of one gradient boundary, whose own gradient is the input `seed`."""

    seed: Expr
    values: Mapping[Var, Expr]  # By the inputs and earlier boundaries that they belong to.
    differentiable: Differentiable


class Lineage(NamedTuple):
    """What the passes have made of the values with markers."""

    simplified: Mapping[Expr, Expr]  # From those to what `simplify` made of them.
    final: Mapping[Expr, Expr]  # From what it made to the values as they are now.


@dataclass(frozen=True)
class Computation:
    """A gradient boundary is a tensor that is one node for Paddle's autograd. Each is an output."""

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
    weight_format: str = "fp32"  # Of the matrices, if they are frozen.
    packs_floats: bool = True  # Also the frozen matrices that stay in float32 get a packed copy.
    couplings: Mapping[Var, Coupling[Var]] = field(default_factory=dict)  # By the op's result.

    # Passes fill in these.
    gradients: Mapping[Var, Gradients] = field(default_factory=dict)
    # The tensor of each input and boundary, as the `differentiable` gradients know them.
    names: Mapping[Expr, Var] = field(default_factory=dict)
    coupled: Mapping[Expr, Coupling[Expr]] = field(default_factory=dict)  # So are `couplings`.
    lineage: Lineage = field(default_factory=lambda: Lineage({}, {}))  # If there are gradients.
    # Further inputs, each with its value from the frozen parameters.
    derived: Mapping[Expr, Expr] = field(default_factory=dict)
    # Values of the frozen parameters. Unless they are in range, `unfolded` must run instead.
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
        """How often each value is an argument or a result."""
        arguments = (arg for value in p.reachable(self.results) for arg in value.args)
        return collections.Counter([*arguments, *self.results])

    def rewritten(
        self, rule: RewriteRule, known: Container[Expr] = (), edges: Edges = p.arguments
    ) -> Computation:
        """The same after `rewrite`, which also drops dead code."""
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
