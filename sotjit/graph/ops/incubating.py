"""The ops under `paddle.incubate`, `paddle.nn.quant` and the gates of mixtures of experts.

These rules only keep sizes symbolic. They are never certain, so the op checks its operands.
"""

from __future__ import annotations

import functools

from sotjit.graph.ir import Meta
from sotjit.graph.ops.registry import dynamic_op, op_without_rule
from sotjit.graph.ops.shape_env import ShapeEnv, shaped
from sotjit.graph.sizes import Size

unchecked = functools.partial(dynamic_op, dtypes=(), fallible=True, gradient="")

op_without_rule("assign_pos", sized_by_data=True, gradient="")
op_without_rule("conv2d_grad full_batch_size_like weight_quantize", gradient="")
op_without_rule("rms_norm")  # Only Paddle 3.2 has it on a CPU, with other parameters.


@unchecked("fused_softmax_mask", gradient="x", saves="output")
def masked_softmax(env: ShapeEnv, x: Meta, mask: Meta) -> Meta:
    return x


@unchecked("number_count")
def number_count(env: ShapeEnv, x: Meta, experts: Size) -> Meta:
    return shaped(x, (experts,))


@unchecked("limit_by_capacity")
def limit_by_capacity(env: ShapeEnv, counts: Meta, capacity: Meta, workers: int) -> Meta:
    return counts


@unchecked("prune_gate_by_capacity")
def prune_gates(env: ShapeEnv, gates: Meta, counts: Meta, experts: int, workers: int) -> Meta:
    return gates


@unchecked("tdm_child")
def tdm_child(
    env: ShapeEnv, x: Meta, tree: Meta, children: int, dtype: object
) -> tuple[Meta, Meta]:
    return (shaped(x, (*x.shape, children)),) * 2
