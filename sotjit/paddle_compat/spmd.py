"""Paddle's SPMD rules, which say how a sharding of an op's operands carries over to its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from paddle.base import core


def forward_rule(name: str) -> Callable[..., Any]:
    """An op's SPMD rule, which takes a `sharded_spec` for each operand and then its attributes."""
    return core.get_phi_spmd_rule(name).infer_forward


def sharded_spec(shape: Sequence[int], split: int | None, ways: int) -> Any:
    """Describes a tensor whose dimension `split` is spread over `ways` devices."""
    attributes = core.TensorDistAttr()
    attributes.dims_mapping = [0 if dim == split else -1 for dim in range(len(shape))]
    attributes.process_mesh = core.ProcessMesh([ways], list(range(ways)), ["x"])
    return core.DistTensorSpec(list(shape), attributes)


def split_dimension(sharding: Any) -> int | None:
    """The dimension that is split in a sharding from an SPMD rule, or None."""
    return sharding.dims_mapping.index(0) if 0 in sharding.dims_mapping else None
