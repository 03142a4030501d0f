"""Communication between the ranks. All of it blocks, and uses only the default group."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import paddle
import paddle.distributed as dist

_SENT_AS = {
    paddle.bool: "int32",
    paddle.int16: "int32",
    paddle.float16: "float32",
    paddle.bfloat16: "float32",
}


class RankError(RuntimeError):
    """Another rank has gone, or the connection to it has failed."""


def position() -> tuple[int, int]:
    """This process's rank and the number of ranks. Initialises the process group if needed."""
    if not dist.is_initialized():
        if int(os.environ.get("PADDLE_TRAINERS_NUM", "1")) < 2:
            return 0, 1
        dist.init_parallel_env()
    return dist.get_rank(), dist.get_world_size()


def _communicate(operation: Callable[..., Any], *args: Any) -> None:
    try:
        operation(*args)
    except (RuntimeError, OSError) as error:
        raise RankError(
            f"rank {dist.get_rank()} lost another rank in {operation.__name__}: {error}"
        ) from error


def _buffer(tensor: paddle.Tensor) -> paddle.Tensor:
    """A flat, contiguous copy of a tensor in a dtype that every communication backend supports."""
    copy = tensor.detach().clone().contiguous()
    return copy.astype(_SENT_AS.get(tensor.dtype, tensor.dtype)).reshape([-1])


def _exchange(tensor: paddle.Tensor, operation: Callable[..., Any], *args: Any) -> paddle.Tensor:
    buffer = _buffer(tensor)
    if buffer.size:
        _communicate(operation, buffer, *args)
    return buffer.astype(tensor.dtype).reshape(tensor.shape)


def total(tensor: paddle.Tensor) -> paddle.Tensor:
    """All-reduce: the sum of every rank's tensor."""
    return _exchange(tensor, dist.all_reduce)


def broadcast(tensor: paddle.Tensor, source: int) -> paddle.Tensor:
    return _exchange(tensor, dist.broadcast, source)


def send(tensor: paddle.Tensor, destination: int) -> None:
    _exchange(tensor, dist.send, destination)


def receive(like: paddle.Tensor, source: int) -> paddle.Tensor:
    return _exchange(like, dist.recv, source)


def collect(tensor: paddle.Tensor) -> list[paddle.Tensor]:
    """All-gather: the list of every rank's tensor."""
    parts: list[paddle.Tensor] = []
    _communicate(dist.all_gather, parts, _buffer(tensor))
    return [part.astype(tensor.dtype).reshape(tensor.shape) for part in parts]
