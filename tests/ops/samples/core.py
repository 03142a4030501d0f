"""Samples of the common ops."""

import math
import operator
from dataclasses import replace

import numpy as np
import paddle
import paddle.nn.functional as F
from ops.drawing import ANY, FLOATS, NUMBERS, Operand
from paddle import _C_ops as C

from sotjit.graph.ir import map_leaves
from sotjit.paddle_compat import versions

CPU = paddle.CPUPlace()
ORDERS = 2.0, 2.0, 1.0, 1.0, 3.0, 1.5, 0.0, math.inf, -math.inf
WHOLE = ("int64", "int32", "bool")
DTYPES = [paddle.float32, paddle.float32, paddle.float64, paddle.int64, paddle.int32, paddle.bool]


def unary(function, dtypes=FLOATS + NUMBERS, numbers=0, low=-2.0, high=2.0):
    return lambda d: (
        function,
        d.tensor(None, dtypes),
        *[d.number(low, high) for _ in range(numbers)],
    )


def binary(function, method=None, dtypes=NUMBERS):
    """With `method`, it is also called through an operator, and with a number on either side."""

    def draw(d):
        x = d.tensor(None, dtypes)
        y = d.number() if method and d.flag() else d.tensor(d.broadcasting(x.shape), dtypes)
        by_operator = method and (d.flag() or not isinstance(y, Operand))
        return method if by_operator else function, *d.pick((x, y), (y, x))

    return draw


def alike(function, *more):
    return lambda d: (function, x := d.tensor(), d.tensor(x.shape), *more)


def without(values, draw):
    """For an op that eager gets wrong at these values, as docs/limits.md says."""

    def spare(x):
        if not isinstance(x, Operand) or x.data.dtype.kind != "f":
            return x
        hit = np.isclose(x.data[..., None], values, atol=0, equal_nan=True).any(-1)
        return replace(x, data=np.where(hit, 1.5, x.data).astype(x.data.dtype))

    return lambda d: map_leaves(spare, draw(d))


def all_tracked(draw):
    """For an op whose backward pass goes wrong in eager unless every operand has a gradient."""
    tracked = lambda x: replace(x, grad=x.data.dtype.kind == "f") if isinstance(x, Operand) else x
    return lambda d: map_leaves(tracked, draw(d))


def reduction(function, dtypes=NUMBERS):
    call = lambda x, axis, keepdim: function(x, axis, keepdim=keepdim)
    return lambda d: (call, x := d.tensor(None, dtypes), d.some_axes(x), d.flag())


def along(function, dtypes=NUMBERS, flags=0):
    return lambda d: (
        function,
        x := d.tensor(None, dtypes),
        d.axis(x),
        *[d.flag() for _ in range(flags)],
    )


def with_tensor(draw, least=0, most=4, dtypes=ANY):
    """`draw(d, x)` gives the function and the arguments after x."""

    def call(d):
        function, *rest = draw(d, x := d.tensor(d.shape(least, most), dtypes))
        return function, x, *rest

    return call


def of_a_copy(function):
    """For an op that works in place, or is native only if its operand is no input."""
    return lambda x, *rest: function(x.clone(), *rest)


def size_at(x, axis):
    return x.shape[axis] if -x.ndim <= axis < x.ndim else 1


def resized(x, axis, size):
    return [size if at == axis % x.ndim else n for at, n in enumerate(x.shape)]


def new_shape(d, x):
    at = d.whole(0, x.ndim)
    shape = [*x.shape[:at], *d.pick([], [1]), math.prod(x.shape[at:]) + d.rarely()]
    return d.pick(shape, shape[::-1], [*shape[:-1], -1], [0, -1], [-1, 2], [-1])


def several(function):
    def draw(d):
        axis = d.axis(x := d.tensor(d.shape(1), ANY))
        shape = lambda: resized(x, axis, d.size()) if function is paddle.concat else x.shape
        return function, [x, *(d.tensor(d.about(shape()), ANY) for _ in range(d.whole(0, 2)))], axis

    return draw


def sections(d, x):
    first = d.count(0, size_at(x, axis := d.axis(x)))
    return paddle.split, [first, d.pick(-1, size_at(x, axis) - first + d.rarely())], axis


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


def pixel_unshuffle(d):
    factor = d.whole(1, 3)
    sides = d.about([factor * d.count(1, 3) for _ in range(3)])
    return F.pixel_unshuffle, d.tensor([d.size(), *sides]), factor, d.pick("NCHW", "NHWC")


def index_put(d, x):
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
    axes, starts, ends, steps, dropped = bounds(d, x)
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


def matmul(d):
    batch, (m, k, n), flips = d.shape(0, 2), (d.size() for _ in "mkn"), (d.rarely(), not d.often())
    left, right = [m, k][:: -1 if flips[0] else 1], [k, n][:: -1 if flips[1] else 1]
    x = d.tensor(batch + left if d.often() else [k])
    y = d.tensor(d.about(d.broadcasting(batch) + right if d.often() else [k]))
    return (paddle.matmul, x, y, *flips) if any(flips) or d.flag() else (operator.matmul, x, y)


def linear_v2(d):
    x = d.tensor([d.count(1, 9) for _ in range(d.whole(1, 3))])  # Eager crashes on an empty one.
    shape, transposed = [x.shape[-1], d.count(1, 9)], d.flag()
    return (
        C.linear_v2,
        x,
        d.tensor(shape[:: -1 if transposed else 1]),
        d.tensor(shape[1:]),
        transposed,
    )


EQUATIONS = """ij,jk->ik bij,bkj->kbi ij,ij->i i,j->ij ijk->ki ij,k->j ijk->kji ij-> ji bi,ik i,i
    ...ij,...jk ...i,ij->...j i...->... bik,bjk->j ii->i ij,jk,kb->ib"""


def einsum(d):
    """`paddle.einsum` spells out an ellipsis, so the op itself is called too."""
    equation = d.pick(*EQUATIONS.split())
    sizes, batch = {letter: d.size() for letter in "bijk"}, d.shape(0, 2)
    terms, xs = equation.partition("->")[0].split(","), []
    for term in terms:
        letters = term.replace("...", ".")
        parts = (d.broadcasting(batch) if a == "." else d.about([sizes[a]]) for a in letters)
        xs.append(d.tensor([n for part in parts for n in part]))
    direct = "->" in equation and len(xs) <= 2 and d.flag()
    return (
        (lambda equation, *xs: C.einsum(xs, equation)[0]) if direct else paddle.einsum,
        equation,
        *xs,
    )


def ordering(d, function):
    """With rows that are long enough for each of the algorithms."""
    x = d.tensor(None, NUMBERS)
    if d.flag():
        x = d.tensor(d.pick([], [d.size()]) + [d.count(17, d.pick(60, 400))], NUMBERS)
    axis = d.pick(-1, d.axis(x))
    if function is C.argsort:
        return function, x, axis, d.flag(), d.flag()
    k = d.count(1, d.pick(min(3, size_at(x, axis)), size_at(x, axis) + d.rarely()))
    return function, x, k, axis, d.flag(), d.often()


def image(d, channels, form="NCHW", sides=2, least=1):
    shape = [
        d.pick(1, 2, d.size()),
        *(d.count(least, least + d.pick(2, 8, 13)) for _ in range(sides)),
    ]
    shape.insert(1 if form[1] == "C" else len(shape), channels)
    return d.tensor(shape)


def pair(d, low, high, sides=2):
    """A number for each spatial axis."""
    return [d.whole(low, high) for _ in range(sides)] if d.flag() else [d.whole(low, high)] * sides


def padding(d, sides=2):
    algorithm = d.pick("EXPLICIT", "EXPLICIT", "EXPLICIT", "SAME", "VALID")
    return pair(d, 0, 2, sides) + (pair(d, 0, 2, sides) if d.flag() else []), algorithm


def data_format(d, sides):
    spatial = "DHW"[-sides:]
    return d.pick(f"NC{spatial}", f"N{spatial}C")


def conv(function, transposed=False, depthwise=False, sides=2):
    def draw(d):
        groups, form = d.pick(2, 5, 16) if depthwise else d.pick(1, 1, 2), data_format(d, sides)
        inner, outer = 1 if depthwise else d.pick(1, 3, 4, 16), d.pick(1, 1, 2, 6, 16)
        first, ones = (
            [inner * groups, outer] if transposed else [outer * groups, inner],
            [1] * sides,
        )
        weight = d.tensor(first + d.pick(pair(d, 1, 4, sides), [3] * sides))
        strides, dilations = d.pick(pair(d, 1, 3, sides), ones), d.pick(pair(d, 1, 2, sides), ones)
        pads, algorithm = padding(d, sides)
        reach = max(weight.shape[2:]) * max(dilations)  # Eager crashes if that is beyond the image.
        small = transposed or algorithm == "SAME"
        x = image(d, inner * groups + d.rarely(), form, sides, least=1 if small else reach)
        extra = ([[], [], [step - 1 for step in strides]][d.whole(0, 2)], []) if transposed else ()
        if transposed and algorithm == "VALID" and d.flag():
            axes = zip(x.shape[1 + (form[1] == "C") :], strides, dilations, weight.shape[2:])
            extra = [], [n * s + step * (k - 1) - d.whole(0, s - 1) for n, s, step, k in axes]
        last = (dilations, groups) if function is C.conv2d else (groups, dilations)
        if transposed and groups > 1 and form[-1] == "C" and versions.IS_3_2:
            # Eager's gradients come from memory that it has not initialised.
            x, weight = replace(x, grad=False), replace(weight, grad=False)
        if transposed and sides == 3:
            form = form.replace("D", "")  # As `F.conv3d_transpose` spells it.
        return function, x, weight, strides, pads, *extra, algorithm, *last, form

    return draw


def pool(function, sides=2):
    def draw(d):
        form, (pads, algorithm) = data_format(d, sides), padding(d, sides)
        x, kind = image(d, d.pick(1, 3, 8, 17), form, sides), d.pick("max", "avg")
        if d.whole(0, 2) == 0:
            window = pair(d, 1, 7, sides), [1] * sides, [0] * sides, False, True
            return function, x, *window, form, "avg", False, True, "EXPLICIT"
        window = pair(d, 1, 4, sides), pair(d, 1, 3, sides), pads, d.flag(), d.flag()
        return function, x, *window, form, kind, d.rarely(), not d.often(), algorithm

    return draw


def resize(mode, *ranks):
    def call(x, size, factor, corners, align_mode, form):
        return F.interpolate(x, size, factor, mode, corners, align_mode, data_format=form)

    def with_tensors(x, given, factor, corners, align_mode, form):
        """As a saved program calls the op."""
        first = 2 if form[1] == "C" else 1
        sides = paddle.shape(x)[first : first + x.ndim - 2] * 2
        tensors = {
            "sizes": lambda: (sides.astype("int32"), None, None),
            "each size": lambda: (None, [sides[k] for k in range(x.ndim - 2)], None),
            "factor": lambda: (None, None, paddle.full([1], factor, "float32")),
        }[given]()
        layout, op = "NCHW" if first == 2 else "NHWC", getattr(C, f"{mode}_interp")
        return op(x, *tensors, layout, -1, -1, -1, [], mode, corners, align_mode)

    def draw(d):
        sides = d.pick(*ranks)
        form = d.pick(*{1: ["NCW", "NWC"], 2: ["NCHW", "NHWC"], 3: ["NCDHW", "NDHWC"]}[sides])
        x, factors = image(d, d.pick(1, 3), form, sides), (2, 2, 4, 3, 0.5, 1.5, 1, 1.3, 1.05, 0.7)
        options = d.flag(), d.whole(0, 1), form
        if given := d.pick(None, None, None, None, "sizes", "each size", "factor"):
            return with_tensors, x, given, d.pick(*factors), *options
        size = d.pick(None, [d.count(1, 12) for _ in range(sides)])
        factor = d.pick(d.pick(*factors), [d.pick(*factors) for _ in range(sides)])
        corners = mode != "nearest" and options[0]
        return call, x, size, None if size else factor, corners, *options[1:]

    return draw


def grid_sample(d):
    """Eager's backward pass crashes on a frozen image, or a coordinate that is not finite."""
    x = image(d, d.pick(1, 3, 17), "NCHW", sides := d.pick(2, 2, 2, 3))
    shape = d.about([x.shape[0], *(d.count(1, 5) for _ in range(sides)), sides])
    grid = d.tensor(shape, low=-(reach := d.pick(1.2, 4)), high=reach)
    if d.flag():  # Onto pixels, edges and the ties between them.
        grid.data[...] = np.round(grid.data * 4) / 4
    elif sides == 2 and not d.grad_enabled:
        grid = d.tensor(shape)
    x.grad |= grid.grad
    modes = d.pick("bilinear", "bilinear", "nearest"), d.pick("zeros", "border", "reflection")
    by_name = lambda x, grid, mode, *_: F.grid_sample(x, grid=grid, mode=mode)
    return F.grid_sample if d.often() else by_name, x, grid, *modes, d.flag()


def arange(d):
    ends, step = [d.count(-3, 3), d.count(2, 20)], d.pick(1, 1, 2, -1, -3, 0.5, 0.1, -0.7)
    ends[0] += d.pick(0, 0, 0.3)
    ends = ends[:: -1 if (step < 0) != d.rarely() else 1]
    return paddle.arange, *ends, step, d.pick(None, None, *FLOATS[-2:])


def pad3d(d):
    mode, form = d.pick("constant", "reflect", "replicate", "circular"), d.pick("NCDHW", "NDHWC")
    x = d.tensor([d.whole(1, 2), *(d.count(1, 5) for _ in range(4))], NUMBERS)
    return C.pad3d, x, [d.pick(0, 1, d.count(0, 2)) for _ in range(6)], mode, d.number(), form


def affine(d, size):
    return (d.maybe(d.tensor(d.about([size]))) for _ in "ab")


def layer_norm(d):
    first = d.whole(1, (x := d.tensor(d.shape(2))).ndim - 1) - d.rarely()
    return C.layer_norm, x, *affine(d, math.prod(x.shape[first:])), d.pick(1e-5, 1e-3), first


def group_norm(d):
    groups, form = d.whole(1, 3), d.pick("NCHW", "NHWC")
    x = image(d, channels := groups * d.whole(1, 3), form, d.whole(1, 2))
    return C.group_norm, x, *affine(d, channels), 1e-5, groups, form


def batch_norm(d):
    form, size = d.pick("NCHW", "NHWC"), d.pick(1, 3, 17)
    x = image(d, size, form, d.whole(0, 2))
    statistics = [Operand(d.data.uniform(0.5, 2, size).astype(x.data.dtype)) for _ in "ab"]
    modes = d.flag(), d.number(0.0, 1.0), 1e-5, form, d.flag(), d.flag()
    return lambda *args: C.batch_norm(*args)[0], x, *statistics, *affine(d, size), *modes


def prelu(d):
    form, size = d.pick("NCHW", "NHWC"), d.whole(1, 3)
    return F.prelu, image(d, size, form, d.whole(0, 2)), d.tensor([d.pick(1, size)]), form


def rnn(d):
    mode, layers, both = d.pick("LSTM", "GRU", "RNN_TANH", "RNN_RELU"), d.whole(1, 2), d.flag()
    gates, cells, batch = {"LSTM": 12, "GRU": 9}.get(mode, 3), layers * (1 + both), d.count(1, 3)
    d.values, make = "normal", lambda *shape: d.tensor(shape, ("float32",), -1, 1)
    state = [make(cells, batch, 3) for _ in range(1 + (mode == "LSTM"))]
    fed = [2 if cell <= both else 3 * (1 + both) for cell in range(cells)]
    weights = [make(gates, n) for each in fed for n in (each, 3)]
    weights += [make(gates) for _ in range(2 * cells)]
    call = lambda x, state, weights, *options: C.rnn(x, state, weights, None, STATE, *options)[::2]
    options = d.pick(0.0, 0.0, 0.0, 0.5), both, 2, 3, layers, mode, 0, False
    return call, make(d.whole(1, 3), batch, 2), state, weights, *options


STATE = paddle.Tensor(paddle.uint8, [], "", paddle.base.core.VarDesc.VarType.DENSE_TENSOR, False)


def cross_entropy(d):
    axis, soft = d.whole(-(x := d.tensor(d.shape(1))).ndim, x.ndim - 1), not d.often()
    hard = d.index(resized(x, axis, 1), x.shape[axis])
    label = d.tensor(x.shape, low=0, high=1, grad=False) if soft else hard
    call = lambda *args: C.cross_entropy_with_softmax(*args)[1]
    return call, x, label, soft, d.often(), True, d.pick(-100, 0, 1), axis


def fractions(d, shape=None):
    return d.tensor(shape, low=0.01, high=0.99)


def bce_loss(d):
    x = fractions(d)
    x.data.round(d.pick(0, 3), out=x.data)
    return C.bce_loss, x, fractions(d, x.shape)


def creation(function, *numbers):
    return lambda d: (function, d.shape(), *(d.number(*n) for n in numbers), d.pick(*DTYPES), CPU)


def like(function, numbers=0):
    return lambda d: (function, d.tensor(None, ANY), *[d.number()] * numbers, d.pick(*DTYPES), CPU)


def in_place(function, *numbers):
    return lambda d: (of_a_copy(function), d.tensor(), *(d.number(*n) for n in numbers))


def flagged(x, value, grad_enabled):
    x = x.clone()
    with paddle.set_grad_enabled(grad_enabled):
        x.stop_gradient = value
    return x


def fractional_pool(function, sides):
    return lambda d: (function, d.tensor([1, 2, *[d.count(7, 8)] * sides]), 3, None, None, True)


def shape_of(function):
    """For an op whose result has arbitrary elements."""
    return lambda *args: function(*args).shape


ACTIVATIONS = "hardswish logsigmoid relu relu6 silu softsign swish tanh_shrink"
FUNCTIONS = """abs acos asin atan atanh ceil cos cosh erf erfinv exp expm1 floor
    isfinite isinf isnan lgamma log log10 log1p log2 reciprocal rsqrt sigmoid sign sin sinh sqrt
    square tan tanh trunc"""
COMPARISONS = dict(equal="eq", not_equal="ne", less_than="lt", less_equal="le")
COMPARISONS |= dict(greater_than="gt", greater_equal="ge")
ARITHMETIC = dict(add="add", subtract="sub", multiply="mul", divide="truediv", remainder="mod")
ARITHMETIC |= dict(floor_divide="floordiv", elementwise_pow="pow")

SAMPLES = {
    # Pointwise
    **{name: unary(getattr(C, name)) for name in f"{FUNCTIONS} {ACTIVATIONS}".split()},
    **{name: unary(getattr(C, name), ANY) for name in ("assign", "logical_not")},
    **{name: unary(getattr(C, name), FLOATS, 1) for name in ("elu", "leaky_relu")},
    **{name: unary(getattr(C, name), FLOATS, 1, 0.0) for name in ("hardshrink", "softshrink")},
    **{n: without([np.inf, -np.inf], unary(getattr(C, n))) for n in ("acosh", "asinh")},
    "bitwise_not": unary(C.bitwise_not, WHOLE),
    "cast": with_tensor(
        lambda d, x: (C.cast, d.pick(*DTYPES, paddle.float16, paddle.uint8, paddle.int8))
    ),
    "celu": unary(C.celu, FLOATS, 1, 0.5),
    "clip": lambda d: (
        paddle.clip,
        d.tensor(None, NUMBERS),
        d.maybe(d.number(-2, 0.5)),
        d.maybe(d.number(0)),
    ),
    "clone": unary(paddle.Tensor.clone, ANY),
    "digamma": lambda d: (C.digamma, d.pick(d.tensor(low=-6, high=30), d.tensor(low=0, high=2))),
    "gelu": lambda d: (F.gelu, d.tensor(), d.pick(False, True, "none", "tanh")),
    "hardsigmoid": unary(C.hardsigmoid, FLOATS, 2),
    "hardtanh": unary(C.hardtanh, FLOATS, 2),
    "logit": unary(C.logit, FLOATS, 1, 0.0, 0.1),
    "mish": unary(C.mish, FLOATS, 1, 1.0, 20.0),
    "round": lambda d: (paddle.round, d.tensor(None, NUMBERS), d.whole(0, 2)),
    "scale": lambda d: (C.scale, d.tensor(None, NUMBERS), d.number(), float(d.number()), d.flag()),
    "selu": unary(C.selu, FLOATS, 2, 1.01),
    "softplus": unary(F.softplus, FLOATS, 2, 0.5, 20.0),
    "stanh": unary(paddle.stanh, FLOATS, 2),
    "thresholded_relu": unary(C.thresholded_relu, FLOATS, 2),
    **{n: binary(getattr(C, n), getattr(operator, m)) for n, m in ARITHMETIC.items()},
    **{n: binary(getattr(C, n), getattr(operator, m), ANY) for n, m in COMPARISONS.items()},
    **{name: binary(getattr(C, name)) for name in ("maximum", "minimum", "fmax", "fmin")},
    **{
        f"bitwise_{n}": binary(getattr(C, f"bitwise_{n}"), None, WHOLE)
        for n in ("and", "or", "xor")
    },
    **{f"logical_{n}": binary(getattr(C, f"logical_{n}"), None, ANY) for n in ("and", "or", "xor")},
    "add_n": alike(lambda x, y: paddle.add_n([x, y, x])),
    "atan2": alike(C.atan2),
    "isclose": alike(paddle.isclose),
    "lerp": with_tensor(
        lambda d, x: (C.lerp, *(d.tensor(d.broadcasting(x.shape)) for _ in "ab")), dtypes=FLOATS
    ),
    "masked_fill": with_tensor(
        lambda d, x: (paddle.masked_fill, d.mask(d.broadcasting(x.shape)), d.number())
    ),
    "pow": unary(paddle.pow, FLOATS, 1, -2.0, 4.0),
    "swiglu": with_tensor(
        lambda d, x: (C.swiglu, d.pick(None, d.tensor(x.shape))), 1, dtypes=FLOATS
    ),
    "where": with_tensor(
        lambda d, x: (
            lambda x, y, m: paddle.where(m, x, y),
            d.tensor(d.broadcasting(x.shape), ANY),
            d.mask(x.shape),
        )
    ),
    # Reductions
    **{name: reduction(getattr(paddle, name)) for name in "amax amin max mean min prod".split()},
    **{name: reduction(getattr(paddle, name), ANY) for name in ("all", "any", "sum")},
    **{name: along(getattr(paddle, name), flags=1) for name in ("argmax", "argmin")},
    **{name: along(getattr(C, name), FLOATS) for name in ("softmax", "log_softmax")},
    "argsort": lambda d: ordering(d, C.argsort),
    "cumprod": along(C.cumprod, flags=2),
    "cumsum": along(C.cumsum, flags=3),
    "identity_loss": lambda d: (C.identity_loss, d.tensor(), d.whole(0, 2)),
    "logcumsumexp": along(C.logcumsumexp, FLOATS, 3),
    "logsumexp": reduction(paddle.logsumexp, FLOATS),
    "mean_all": unary(C.mean_all, FLOATS),
    "p_norm": with_tensor(
        lambda d, x: (C.p_norm, d.pick(*ORDERS), d.axis(x), 1e-12, d.flag(), d.flag()),
        1,
        dtypes=FLOATS,
    ),
    "searchsorted": with_tensor(
        lambda d, x: (
            C.searchsorted,
            d.tensor([*d.about(x.shape[:-1]), d.size()], NUMBERS),
            d.flag(),
            d.flag(),
        ),
        1,
        dtypes=NUMBERS,
    ),
    "squared_l2_norm": unary(C.squared_l2_norm, FLOATS),
    "clip_by_norm": lambda d: (*unary(C.clip_by_norm, FLOATS)(d), d.pick(0.5, 2.0, 100.0)),
    "topk": lambda d: ordering(d, paddle.topk),
    # Creation
    "arange": arange,
    "empty": creation(shape_of(C.empty)),
    "empty_like": like(shape_of(C.empty_like)),
    "eye": lambda d: (paddle.eye, d.size(), d.maybe(d.size()), d.pick(*NUMBERS)),
    "fill": in_place(C.fill_, ()),
    "full": creation(C.full, ()),
    "full_like": like(C.full_like, 1),
    "linspace": lambda d: (paddle.linspace, d.number(), d.number(), d.size(), d.pick(*FLOATS)),
    "logspace": lambda d: (paddle.logspace, d.number(), d.number(), d.size()),
    "numel": unary(paddle.numel, ANY),
    "ones": creation(C.ones),
    "ones_like": like(C.ones_like),
    "range_v2": lambda d: (paddle.range, d.count(-3, 3), d.count(4, 20), d.pick(1, 2)),
    "shape64": unary(paddle.shape, ANY),
    "to_tensor": lambda d: (
        paddle.to_tensor,
        d.pick(d.number(), [d.number(), 1], [[True], [False]], [[1], 2], []),
        d.pick(None, *NUMBERS[-4:]),
    ),
    "zeros": creation(C.zeros),
    "zeros_like": like(C.zeros_like),
    "_copy_to": with_tensor(lambda d, x: (paddle.Tensor._copy_to, CPU, True)),
    # Movement
    "concat": several(paddle.concat),
    "contiguous": unary(lambda x: (x.contiguous(), x.clone().contiguous()), ANY),
    "detach": unary(paddle.Tensor.detach, ANY),
    "diagonal": with_tensor(lambda d, x: (paddle.diagonal, d.whole(-2, 2), d.axis(x), -1), 2),
    "expand": with_tensor(
        lambda d, x: (
            paddle.expand,
            d.shape(0, 1) + [d.size() if n == 1 else d.pick(n, -1) for n in x.shape],
        )
    ),
    "expand_as": with_tensor(
        lambda d, x: (lambda y, x: paddle.expand_as(x, y), d.tensor(d.broadcasting(x.shape), ANY))
    ),
    "flatten": with_tensor(
        lambda d, x: (paddle.flatten, d.pick(0, d.axis(x)), d.pick(-1, d.axis(x)))
    ),
    "flip": with_tensor(lambda d, x: (paddle.flip, d.axes(x))),
    "meshgrid": lambda d: (
        paddle.meshgrid,
        *(d.tensor(d.shape(0, 1), NUMBERS) for _ in range(d.whole(2, 3))),
    ),
    "pad": with_tensor(
        lambda d, x: (C.pad, [d.count(0, 2) for _ in range(2 * x.ndim)], d.number()), 1
    ),
    "pad3d": pad3d,
    "repeat_interleave": with_tensor(
        lambda d, x: (paddle.repeat_interleave, d.count(1, 3), d.maybe(d.axis(x))), 1
    ),
    "reshape": with_tensor(lambda d, x: (paddle.reshape, new_shape(d, x))),
    "roll": with_tensor(
        lambda d, x: (
            paddle.roll,
            *d.pick((d.count(-9, 9),), (d.count(-9, 9), d.axis(x)), ([1, d.count(-9, 9)], [0, -1])),
        )
    ),
    "set_stop_gradient": lambda d: (flagged, d.tensor(), d.flag(), d.flag()),
    "split": with_tensor(sections, 1),
    "split_with_num": with_tensor(lambda d, x: (paddle.split, d.whole(1, 2), d.axis(x)), 1),
    "squeeze": with_tensor(lambda d, x: (paddle.squeeze, d.some_axes(x))),
    "stack": several(paddle.stack),
    "tile": with_tensor(lambda d, x: (paddle.tile, [d.count(1, 3) for _ in range(d.whole(1, 4))])),
    "transpose": with_tensor(
        lambda d, x: (
            paddle.transpose,
            [a - x.ndim * d.flag() for a in d.form.sample(range(x.ndim), x.ndim)],
        )
    ),
    "tril": with_tensor(lambda d, x: (paddle.tril, d.count(-3, 3)), 1),
    "triu": with_tensor(lambda d, x: (paddle.triu, d.count(-3, 3)), 1),
    "unbind": along(paddle.unbind, ANY),
    "unsqueeze": with_tensor(
        lambda d, x: (paddle.unsqueeze, d.pick(d.axis(x), x.ndim, [0, -1], [d.axis(x)] * 2))
    ),
    "unstack": along(paddle.unstack),
    "view_shape": with_tensor(
        lambda d, x: (d.pick(paddle.view, of_a_copy(paddle.view)), new_shape(d, x))
    ),
    # Indexing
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
    # Products and images
    "bmm": with_tensor(
        lambda d, x: (paddle.bmm, d.tensor(d.about([*x.shape[::2], d.size()]))), 3, 3, FLOATS
    ),
    "einsum": einsum,
    "linear": with_tensor(
        lambda d, x: (
            F.linear,
            d.tensor(d.about([x.shape[-1], n := d.size()])),
            d.maybe(d.tensor([n])),
        ),
        1,
        dtypes=FLOATS,
    ),
    "linear_v2": linear_v2,
    "matmul": matmul,
    "conv2d": conv(C.conv2d),
    "conv2d_transpose": conv(C.conv2d_transpose, transposed=True),
    "depthwise_conv2d": conv(C.depthwise_conv2d, depthwise=True),
    "depthwise_conv2d_transpose": conv(C.depthwise_conv2d_transpose, True, True),
    "pixel_shuffle": lambda d: (
        F.pixel_shuffle,
        image(d, d.pick(4, 8, 36), form := d.pick("NCHW", "NHWC")),
        d.whole(1, 3),
        form,
    ),
    "pixel_unshuffle": pixel_unshuffle,
    "channel_shuffle": lambda d: (
        F.channel_shuffle,
        image(d, d.pick(4, 6, 36), form := d.pick("NCHW", "NHWC")),
        d.whole(1, 3),
        form,
    ),
    "pool2d": pool(C.pool2d),
    "bicubic_interp": resize("bicubic", 2),
    "bilinear_interp": resize("bilinear", 2),
    "grid_sample": grid_sample,
    "linear_interp": resize("linear", 1),
    "nearest_interp": resize("nearest", 2, 2, 3),
    "trilinear_interp": resize("trilinear", 3),
    # Layers
    "batch_norm": batch_norm,
    "bce_loss": bce_loss,
    "cross_entropy_with_softmax": cross_entropy,
    "group_norm": group_norm,
    "huber_loss": lambda d: (C.huber_loss, x := d.tensor(), d.tensor(x.shape), d.number(0.5)),
    "instance_norm": lambda d: (
        C.instance_norm,
        image(d, 3, "NCHW", d.whole(1, 2)),
        *affine(d, 3),
        1e-5,
    ),
    "kldiv_loss": lambda d: alike(C.kldiv_loss, "none", d.flag())(d),
    "label_smooth": with_tensor(
        lambda d, x: (
            C.label_smooth,
            d.pick(None, None, d.tensor(x.shape[-1:])),
            float(d.number(0.0, 1.0)),
        ),
        1,
        dtypes=FLOATS,
    ),
    "layer_norm": layer_norm,
    "log_loss": lambda d: (F.log_loss, x := fractions(d, [d.size(), 1]), fractions(d, x.shape)),
    "prelu": prelu,
    "rnn": rnn,
    # Random
    **{
        name: lambda d, name=name: (getattr(C, name), fractions(d, d.shape(1)))
        for name in ("bernoulli", "dirichlet", "poisson", "standard_gamma")
    },
    "binomial": lambda d: (
        paddle.binomial,
        x := d.tensor(None, low=1, high=9),
        fractions(d, x.shape),
    ),
    "class_center_sample": lambda d: (
        lambda x: F.class_center_sample(x, 20, 6)[0],
        d.index([d.count(2, 9)], 9),
    ),
    "dropout": lambda d: (
        lambda x, rate, training, mode: F.dropout(x, rate, training=training, mode=mode),
        d.tensor(),
        d.number(0.0, 1.0),
        d.often(),
        d.pick("upscale_in_train", "downscale_in_infer"),
    ),
    "exponential": in_place(C.exponential_, (0.5,)),
    "fractional_max_pool2d": fractional_pool(F.fractional_max_pool2d, 2),
    "fractional_max_pool3d": fractional_pool(F.fractional_max_pool3d, 3),
    "gaussian": lambda d: (paddle.normal, d.number(), d.number(0.0), d.shape()),
    "gaussian_inplace": in_place(paddle.normal_, (), (0.0,)),
    "gumbel_softmax": with_tensor(
        lambda d, x: (F.gumbel_softmax, d.number(0.5), d.flag(), d.axis(x)), dtypes=FLOATS
    ),
    "multinomial": lambda d: (
        paddle.multinomial,
        fractions(d, d.shape(1, 2)),
        d.count(1, 3),
        d.flag(),
    ),
    "randint": lambda d: (paddle.randint, d.count(-3, 2), d.count(2, 9), d.shape()),
    "random": lambda d: (of_a_copy(paddle.Tensor.random_), d.tensor(), 0, d.count(2, 9)),
    "randperm": lambda d: (paddle.randperm, d.size(), d.pick(*NUMBERS)),
    "rrelu": lambda d: (F.rrelu, d.tensor(), 0.1, d.number(0.2, 0.9), d.flag()),
    "truncated_gaussian_random": lambda d: (
        C.truncated_gaussian_random,
        d.shape(1),
        0.0,
        1.0,
        0,
        -2.0,
        2.0,
        paddle.float32,
        CPU,
    ),
    "uniform": lambda d: (
        paddle.uniform,
        d.shape(),
        d.pick(*FLOATS),
        d.number(-2, 0),
        d.number(0.5),
    ),
    "uniform_inplace": in_place(paddle.Tensor.uniform_, (-2, 0), (0.5,)),
}

# The ops that an older Paddle lacks.
