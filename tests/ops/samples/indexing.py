"""Samples of the ops that read or write chosen elements."""

import operator

import paddle
import paddle.nn.functional as F
from ops.drawing import ANY, NUMBERS
from ops.patterns import resized, size_at, with_tensor
from paddle import _C_ops as C


def getitem(d, x):
    if d.often() or not x.ndim:
        return operator.getitem, d.key(x)
    x.layout = "dense"  # Otherwise eager gets the shape wrong.
    picks = [d.index(d.shape(0, 1), size, negative=True, checked=False) for size in x.shape]
    keys = (picks[0],), (slice(None),) * (x.ndim - 1) + (picks[-1],), tuple(picks[:2])
    return operator.getitem, d.pick(*keys, (d.mask(x.shape[:1]),), (0, ..., picks[-1]))


def assigned(x, key, value):
    y = x.clone()
    y[key] = value
    return y


def by_tensors(d, x):
    """A key with neighbouring tensors, which may repeat a position."""
    first, shape = d.whole(0, x.ndim - 1), d.shape(1, 2)
    numbers = [d.count(-n, n - 1) for n in x.shape[: d.whole(0, first)]]
    slices = [d.pick(slice(None), slice(1, None), slice(None, None, 2))] * (first - len(numbers))
    sizes = x.shape[first : d.whole(first + 1, x.ndim)]
    picks = [d.index(d.pick(shape, shape[-1:]), n, negative=True, checked=False) for n in sizes]
    return (*numbers, *slices, *picks)


def put_by_tensors(d, x, key):
    part = x.data[tuple(k if isinstance(k, int) else slice(None) for k in key)]
    part = part[tuple(getattr(k, "data", k) for k in key if not isinstance(k, int))]
    return d.tensor(d.broadcasting(list(part.shape)), (x.data.dtype.name,), grad=False)


def index_put(d, x):
    if d.pick(False, False, False, True):
        mask = d.tensor(x.shape[: d.whole(1, x.ndim)], ("bool",))
        return paddle.index_put, (mask,), d.tensor([1], (x.data.dtype.name,), grad=False), False
    sizes, count = x.shape[: d.whole(1, x.ndim)], d.size()
    indices = tuple(d.index([count], n, negative=True, checked=False) for n in sizes)
    value = put_by_tensors(d, x, indices) if x.data.size else d.tensor([1])
    return paddle.index_put, indices, value, d.flag()


def scatter(d, x):
    index = d.index([d.size()] + [1] * d.flag(), x.shape[0], negative=True)
    return paddle.scatter, index, d.tensor([index.shape[0], *x.shape[1:]], NUMBERS), d.flag()


def setitem(d, x):
    if x.ndim and not d.often():
        key = (*[slice(None)] * d.rarely(), d.mask(d.about(x.shape[: d.whole(1, x.ndim)])))
        return assigned, key, d.number()
    if x.ndim and x.data.size and d.flag():
        x.grad = False
        return assigned, (key := by_tensors(d, x)), put_by_tensors(d, x, key)
    key = (...,) if 0 in x.shape else d.key(x)
    part = list(x.data[key].shape)
    grad = all(item is not None for item in key)  # Otherwise eager's may be uninitialised.
    return assigned, key, d.pick(d.number(), d.tensor(d.broadcasting(part), ANY, grad=grad))


def bounds(d, x):
    """Axes, starts, ends, steps, and the axes that have one element and go."""
    axes = d.form.sample(range(x.ndim), d.whole(1, x.ndim))
    dropped = [axis for axis in axes if x.shape[axis] and not d.often()]
    starts = [d.count(-x.shape[a] - 1, x.shape[a] + 1) if d.flag() else 0 for a in axes]
    ends = [d.count(-x.shape[a] - 1, x.shape[a] + 1) if d.flag() else 2**31 - 1 for a in axes]
    for at, axis in enumerate(axes):
        if axis in dropped:
            starts[at] = d.count(0, x.shape[axis] - 1)
            ends[at] = starts[at] + 1
    return axes, starts, ends, [1 if a in dropped else d.pick(1, 1, 2, 3) for a in axes], dropped


def slice_op(d, x):
    axes, starts, ends, _, dropped = bounds(d, x)
    return paddle._C_ops.slice, axes, starts, ends, [1] * len(axes), dropped


def strided_slice(d, x):
    return paddle.strided_slice, *bounds(d, x)[:4]


def set_value(d, x):
    axes, starts, ends, steps, dropped = d.pick(*[bounds(d, x)] * 4, [[]] * 5)
    keys = dict(zip(axes, map(slice, starts, ends, steps)))
    part = x.data[tuple(keys.get(axis, slice(None)) for axis in range(x.ndim))].shape
    value = d.tensor(d.broadcasting([n for at, n in enumerate(part) if at not in dropped]), NUMBERS)
    return paddle._C_ops.set_value_with_tensor, value, starts, ends, steps, axes, dropped, []


def picking(function, negative=True):
    def draw(d, x):
        axis = d.axis(x)
        return function, d.index([d.size()], size_at(x, axis), negative), axis

    return with_tensor(draw, 1)


def gather_nd(d, x):
    depth = d.whole(1, x.ndim)
    return paddle.gather_nd, d.index([*d.shape(0, 2), depth], min(x.shape[:depth]), negative=True)


def take_along_axis(d, x):
    axis = d.whole(-x.ndim, x.ndim - 1)
    index = d.index(resized(x, axis, d.size()), x.shape[axis], negative=True)
    return paddle.take_along_axis, index, axis, d.flag()


def put_along_axis(d, x):
    axis, how = (
        d.count(0, len(x.shape) - 1),
        (d.pick(*"assign add mul mean amax amin".split()), d.often()),
    )
    index = d.index(resized(x, axis, d.size()), x.shape[axis])
    return C.put_along_axis, index, d.tensor(index.shape, NUMBERS), axis, *how


def rows(function, *more):
    def draw(d, x):
        index = d.index([d.size()], x.shape[0])
        return function, index, d.tensor([*index.shape, *x.shape[1:]], NUMBERS), *more

    return with_tensor(draw, 1, dtypes=NUMBERS)


def embedding(d):
    size, padding = d.count(3, 6), d.pick(-1, -1, 0, 2)
    index = d.index(d.shape(0, 2), size, checked=padding == -1)
    return C.embedding, index, d.tensor([size, d.size()]), padding, False


SAMPLES = {
    "embedding": embedding,
    "gather": picking(paddle.gather),
    "gather_nd": with_tensor(gather_nd, 1),
    "getitem": with_tensor(getitem),
    "index_add": rows(lambda x, index, value: paddle.index_add(x, index, 0, value)),
    "index_put": with_tensor(index_put, 1),
    "index_sample": with_tensor(
        lambda d, x: (paddle.index_sample, d.index([x.shape[0], d.size()], x.shape[1])),
        2,
        2,
        NUMBERS,
    ),
    "index_select": picking(paddle.index_select, negative=False),
    "nonzero": with_tensor(lambda d, x: (paddle.nonzero,), 1),
    "one_hot": lambda d: (F.one_hot, d.index(d.shape(0, 2), n := d.count(1, 9)), n),
    "put_along_axis": with_tensor(put_along_axis, 1, dtypes=NUMBERS),
    "scatter": with_tensor(scatter, 1, dtypes=NUMBERS),
    "scatter_nd_add": rows(lambda x, index, value: paddle.scatter_nd_add(x, index[:, None], value)),
    "sequence_mask": lambda d: (F.sequence_mask, d.index(d.shape(1, 2), 5), d.maybe(d.count(5, 9))),
    "setitem": with_tensor(setitem),
    "slice": with_tensor(slice_op, 1),
    "strided_slice": with_tensor(strided_slice, 1),
    "set_value_with_tensor": with_tensor(set_value, 1, 4, NUMBERS),
    "take_along_axis": with_tensor(take_along_axis, 1),
}
