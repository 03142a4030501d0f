"""The transducer loss, the edit distance and the hierarchical sigmoid.

These rules only keep sizes symbolic. They are never certain, so each op checks its own operands.
"""

from __future__ import annotations

import functools
from typing import Literal

from sotjit.graph.dtypes import UNDEFINED
from sotjit.graph.ir import Meta
from sotjit.graph.ops.registry import dynamic_op
from sotjit.graph.ops.shape_env import ShapeEnv, shaped

unchecked = functools.partial(dynamic_op, dtypes=(), fallible=True)


@unchecked("warprnnt", gradient="x")
def transducer_loss(
    env: ShapeEnv,
    x: Meta,
    label: Meta,
    lengths: Meta,
    label_lengths: Meta,
    blank: int,
    fast_emit: float,
) -> Meta:
    return shaped(x, x.shape[:1])


@unchecked("edit_distance", gradient="")
def edit_distance(
    env: ShapeEnv, x: Meta, y: Meta, x_lengths: Meta, y_lengths: Meta, normalized: bool
) -> tuple[Meta, Meta]:
    """Shape rule of `edit_distance`, which gives the number of sequences and then the distances."""
    return shaped(x, (1,)), shaped(x, (*x.shape[:1], 1))


@unchecked("hsigmoid_loss", gradient="x weight bias")
def hierarchical_sigmoid(
    env: ShapeEnv,
    x: Meta,
    label: Meta,
    weight: Meta,
    bias: Meta | None,
    paths: Meta | None,
    codes: Meta | None,
    classes: int,
    sparse: Literal[False],
    ignored: object = None,
) -> tuple[Meta, Meta, Meta]:
    """Shape rule of `hsigmoid_loss`. The two results after the loss are for its gradient."""
    private = shaped(x, (), UNDEFINED)
    return shaped(x, (*x.shape[:1], 1)), private, private
