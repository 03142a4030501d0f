"""Paddle's own predictor, and its readers and writers of model files.

The predictor's names stay Paddle's while `sotjit.install` replaces those in `paddle.inference`.
Paths go to Paddle as bytes, since it refuses a string whose file name is not UTF-8.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import paddle
from paddle.base import core, framework
from paddle.base.proto import framework_pb2

create_predictor = core.create_predictor
Predictor: Any = core.PaddleInferPredictor
PredictorPool: Any = core.PredictorPool
Handle: Any = core.PaddleInferTensor
HandleDType: Any = core.PaddleDType

program_proto: Any = framework_pb2  # The protobuf classes of an old program (`.pdmodel`).

_HEADER_BYTES = 20  # Of each tensor in a file, before its type and shape.


def old_op_proto(op: str) -> Any:
    """The inputs and attributes of an op of the old IR, or None if this Paddle lacks the op."""
    return framework.OpProtoHolder.instance().op_proto_map.get(op)


def old_op_defaults(op: str) -> dict[str, Any]:
    return core.get_op_attrs_default_value(op.encode())


def load_weights(path: Path, tensors: Mapping[str, paddle.Tensor]) -> None:
    """Fills the tensors from a file that holds them in this order."""
    dense = [tensor.get_tensor() for tensor in tensors.values()]
    core.load_combine_func(bytes(path), [*tensors], dense, False, core.CPUPlace())
    # Paddle does not notice if a file ends within its last tensor.
    if (missing := sum(map(_stored_bytes, dense)) - path.stat().st_size) > 0:
        raise ValueError(f"it ends {missing} bytes early")


def save_weights(path: Path, tensors: Mapping[str, paddle.Tensor]) -> None:
    dense = [tensor.get_tensor() for tensor in tensors.values()]
    core.save_combine_func(dense, [*tensors], bytes(path), True, False, False)


def _stored_bytes(dense: Any) -> int:
    description = framework_pb2.VarType.TensorDesc(
        data_type=int(dense._dtype()), dims=dense.shape()
    )
    data = math.prod(dense.shape()) * core.size_of_dtype(dense._dtype())
    lod = sum(8 * (1 + len(level)) for level in dense.lod())
    return _HEADER_BYTES + lod + description.ByteSize() + data
