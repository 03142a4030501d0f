"""Samples of message passing, segment reductions, and other ops that count by index."""

import paddle
from ops.drawing import NUMBERS, Operand
from ops.patterns import all_tracked, along, size_at, with_tensor
from paddle import geometric

REDUCTIONS = ("sum", "mean", "max", "min")
MESSAGES = ("add", "sub", "mul", "div")


def features(d, rows, row):
    return d.tensor([rows, *row], NUMBERS)


def edges(d, sources, targets):
    """Always in range, as eager's kernels do not check."""
    count, dtype = d.count(1, 40), d.pick("int64", "int32")
    return [Operand(d.data.integers(0, n, count).astype(dtype)) for n in (sources, targets)]


def row_shape(d):
    return [d.count(1, d.pick(3, 20)) for _ in range(d.whole(0, 2))]


def send_u_recv(d):
    nodes, size = d.count(1, 9), d.pick(None, d.count(1, 12))
    x, reduce = features(d, nodes, row_shape(d)), d.pick(*REDUCTIONS)
    return geometric.send_u_recv, x, *edges(d, nodes, size or nodes), reduce, size


def send_ue_recv(d):
    nodes, row = d.count(1, 9), row_shape(d)
    source, target = edges(d, nodes, nodes)
    x, y = features(d, nodes, row), features(d, source.shape[0], [d.pick(n, 1) for n in row])
    how = d.pick(*MESSAGES[:3]), d.pick(*REDUCTIONS), d.pick(None, nodes + 2)
    return geometric.send_ue_recv, x, y, source, target, *how


def send_uv(d):
    nodes, row = d.count(1, 9), row_shape(d)
    x, y = (features(d, nodes, [d.pick(n, n, 1) for n in row]) for _ in "xy")
    return geometric.send_uv, x, y, *edges(d, nodes, nodes), d.pick(*MESSAGES[:3])


def segment_pool(d):
    ids = edges(d, 6, 6)[0]
    if not d.rarely():
        ids.data.sort()
    function = getattr(geometric, f"segment_{d.pick(*REDUCTIONS)}")
    return function, features(d, ids.shape[0], row_shape(d)), ids


def bincount(d):
    x = edges(d, 9, 9)[0]
    x.data -= d.rarely()
    return (
        paddle.bincount,
        x,
        d.pick(None, d.tensor(x.shape, grad=False)),
        d.pick(0, d.count(1, 12)),
    )


def repeat_by_tensor(d, x):
    axis = d.whole(-x.ndim, x.ndim - 1)
    repeats = d.index([size_at(x, axis)], 4, checked=False)
    repeats.data[:1] += 1
    return paddle.repeat_interleave, repeats, axis


SAMPLES = {
    "bincount": bincount,
    "cummax": along(paddle.cummax),
    "cummin": along(paddle.cummin),
    "repeat_interleave_with_tensor_index": with_tensor(repeat_by_tensor, 1, dtypes=NUMBERS),
    "segment_pool": segment_pool,
    "send_u_recv": send_u_recv,
    "send_ue_recv": all_tracked(send_ue_recv),
    "send_uv": all_tracked(send_uv),
}
