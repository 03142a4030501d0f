"""Shape rules over symbolic sizes.

A rule is needed only when a size is symbolic; otherwise the real op tells the shape. It gets an op's
canonical parameters and returns one shape, or a list for several results. It must add guards for all
that makes the call valid, since native kernels do not check. An op with no rule, or whose rule
returns None, has its sizes specialised.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from sotjit.graph import signatures
from sotjit.graph.ir import Var
from sotjit.graph.sizes import Sym, hint, product

Shape = tuple[Any, ...]
ShapeRule = Callable[..., Any]
RULES: dict[str, ShapeRule] = {}
# The parameters that a rule may get as symbols. All others are specialised first.
SYMBOLIC_PARAMETERS = frozenset(
    """x y bias data diagonal ends index max maxlen min out_h out_w paddings repeats scale sections shape
    shifts starts value""".split()
)


class Sizes(Protocol):
    def holds(self, op: str, left: Any, right: Any) -> bool:
        """The outcome of a comparison in this call, which a guard then keeps."""

    def specialise(self, number: Any) -> Any:
        """A number's value in this call, which a guard then keeps."""

    def contents(self, var: Var) -> Any:
        """A tensor's data as an array of numbers and symbols, if that is known."""


def shape_rule(*names: str) -> Callable[[ShapeRule], ShapeRule]:
    def register(rule: ShapeRule) -> ShapeRule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _shape(operand: Any) -> Shape:
    return operand.meta.shape if isinstance(operand, Var) else np.shape(hint(operand))


def _same(env: Sizes, left: Any, right: Any) -> Any:
    env.holds("eq", left, right)
    return right if isinstance(left, Sym) else left


def _broadcast(env: Sizes, *shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                result[axis] = size if result[axis] == 1 else _same(env, result[axis], size)
    return tuple(result)


def _axes(axis: Any, rank: int) -> list[int]:
    listed = [] if axis is None else np.ravel(axis).tolist()
    return [a % max(rank, 1) for a in listed] or list(range(rank))


def _replaced(shape: Shape, axis: int, *sizes: Any) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


@shape_rule(*signatures.UNARY, *"cast clip elu flip full_like gelu hardsigmoid hardtanh".split())
@shape_rule(
    *"leaky_relu log_softmax mish pow roll scale set_stop_gradient softmax softplus".split()
)
@shape_rule(*"celu cumprod dropout hardshrink round selu softshrink tril triu".split())
def like_input(env: Sizes, x: Var, **rest: Any) -> Any:
    return None if rest.get("axis", 0) is None else x.meta.shape


@shape_rule(*signatures.BINARY, "where", "masked_fill", "expand_as", "lerp")
def broadcast(env: Sizes, **operands: Any) -> Shape:
    return _broadcast(env, *map(_shape, operands.values()))


@shape_rule("bce_loss", "huber_loss", "label_smooth", "sigmoid_cross_entropy_with_logits")
def loss_by_element(env: Sizes, **operands: Any) -> list[Shape]:
    return [_broadcast(env, *(v.meta.shape for v in operands.values() if isinstance(v, Var)))] * 2


@shape_rule("einsum")
def einsum(env: Sizes, xs: list[Var], equation: str) -> Shape | None:
    operands, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow or "." in equation:
        return None
    found: dict[str, Shape] = {}
    for letters, x in zip(operands.split(","), xs):
        for letter, size in zip(letters, x.meta.shape):
            found[letter] = _broadcast(env, found.get(letter, ()), (size,))
    return tuple(found[letter][0] for letter in result)


@shape_rule("meshgrid")
def meshgrid(env: Sizes, xs: list[Var]) -> list[Shape]:
    return [tuple(product(x.meta.shape) for x in xs)] * len(xs)


@shape_rule("repeat_interleave")
def repeat_interleave(env: Sizes, x: Var, repeats: Any, axis: int, output_size: int) -> Any:
    return None if output_size > 0 else _replaced(x.meta.shape, axis, x.meta.shape[axis] * repeats)


@shape_rule("pixel_shuffle")
def pixel_shuffle(env: Sizes, x: Var, factor: int, data_format: str) -> Shape:
    sides, _, assemble = _spatial(env, x, data_format, [0, 0], "")
    channels = env.specialise(x.meta.shape[1 if data_format == "NCHW" else -1])
    return assemble(channels // factor**2, [side * factor for side in sides])


@shape_rule("index_sample")
def index_sample(env: Sizes, x: Var, index: Var) -> Shape:
    return _same(env, x.meta.shape[0], index.meta.shape[0]), index.meta.shape[1]


@shape_rule("put_along_axis")
def put_along_axis(env: Sizes, x: Var, index: Var, value: Var, axis: int, **rest: Any) -> Shape:
    _broadcast(env, take_along_axis(env, x, index, axis), value.meta.shape)
    return x.meta.shape


@shape_rule("add_n")
def add_n(env: Sizes, xs: list[Var]) -> Shape:
    return _broadcast(env, *map(_shape, xs))


@shape_rule("swiglu")
def swiglu(env: Sizes, x: Var, y: Var | None) -> Shape:
    if y is not None:
        return _broadcast(env, x.meta.shape, y.meta.shape)
    return _replaced(x.meta.shape, -1, env.specialise(x.meta.shape[-1]) // 2)


@shape_rule(*signatures.REDUCTIONS, "sum", "prod", "logsumexp", "argmax", "argmin", "p_norm")
def reduction(env: Sizes, x: Var, axis: Any, keepdim: bool, **rest: Any) -> Shape:
    whole = rest.get("flatten") or rest.get("reduce_all") or rest.get("as_vector")
    reduced = _axes(None if whole else axis, len(x.meta.shape))
    kept = ((1 if at in reduced else size, at) for at, size in enumerate(x.meta.shape))
    return tuple(size for size, at in kept if keepdim or at not in reduced)


@shape_rule("mean_all", "numel")
def mean_all(env: Sizes, x: Var) -> Shape:
    return ()


@shape_rule("identity_loss")
def identity_loss(env: Sizes, x: Var, reduction: int) -> Shape:
    return x.meta.shape if reduction == 2 else ()


@shape_rule("cumsum")
def cumsum(env: Sizes, x: Var, flatten: bool, **rest: Any) -> Shape:
    return (product(x.meta.shape),) if flatten else x.meta.shape


@shape_rule("matmul", "bmm")
def matmul(
    env: Sizes, x: Var, y: Var, transpose_x: bool = False, transpose_y: bool = False
) -> Shape:
    left, right = x.meta.shape, y.meta.shape
    rows, inner = left[-2:][:: -1 if transpose_x else 1] if len(left) > 1 else (None, left[0])
    depth, columns = right[-2:][:: -1 if transpose_y else 1] if len(right) > 1 else (right[0], None)
    _same(env, inner, depth)
    return (*_broadcast(env, left[:-2], right[:-2]), *(n for n in (rows, columns) if n is not None))


@shape_rule("linear")
def linear(env: Sizes, x: Var, weight: Var, bias: Var | None) -> Shape:
    return _broadcast(env, matmul(env, x, weight), _shape(bias))


@shape_rule("full", "uniform", "gaussian", "randint", "zeros", "ones", "empty")
def creation(env: Sizes, shape: list[Any], **rest: Any) -> Shape:
    return tuple(shape)


@shape_rule("to_tensor")
def to_tensor(env: Sizes, data: Any, **rest: Any) -> Shape:
    return np.array(data, dtype=object).shape


@shape_rule("shape64")
def shape64(env: Sizes, x: Var) -> Shape:
    return (len(x.meta.shape),)


@shape_rule("arange")
def arange(env: Sizes, start: Var, end: Var, step: Var, **rest: Any) -> Shape | None:
    bounds = [env.contents(var) for var in (start, end, step)]
    if any(bound is None or hint(bound.flat[0]) % 1 for bound in bounds):
        return None
    first, last, stride = (n if isinstance(n := bound.flat[0], Sym) else int(n) for bound in bounds)
    stride = int(env.specialise(stride))
    if stride <= 0 or type(hint(last - first)) is not int or not env.holds("lt", last, 2**24):
        return None
    return ((last - first + stride - 1) // stride,)


@shape_rule("reshape", "view_shape")
def reshape(env: Sizes, x: Var, shape: list[Any]) -> Shape | None:
    if 0 in x.meta.shape:
        return None
    result = [x.meta.shape[at] if env.holds("eq", n, 0) else n for at, n in enumerate(shape)]
    total = product(x.meta.shape)
    if free := [at for at, size in enumerate(result) if env.holds("lt", size, 0)]:
        env.specialise(result[free[0]])
        result[free[0]] = total // product(size for at, size in enumerate(result) if at not in free)
    _same(env, product(result), total)
    return tuple(result)


@shape_rule("flatten")
def flatten(env: Sizes, x: Var, start_axis: int, stop_axis: int) -> Shape:
    shape = x.meta.shape or (1,)
    start, stop = start_axis % len(shape), stop_axis % len(shape) + 1
    return (*shape[:start], product(shape[start:stop]), *shape[stop:])


@shape_rule("transpose")
def transpose(env: Sizes, x: Var, perm: list[int]) -> Shape:
    return tuple(x.meta.shape[axis] for axis in perm)


@shape_rule("squeeze")
def squeeze(env: Sizes, x: Var, axis: Any) -> Shape:
    axes = _axes(axis, len(x.meta.shape))
    return tuple(size for at, size in enumerate(x.meta.shape) if at not in axes or size != 1)


@shape_rule("unsqueeze")
def unsqueeze(env: Sizes, x: Var, axis: Any) -> Shape:
    result = list(x.meta.shape)
    for at in np.ravel(axis).tolist():
        result.insert(at % (len(result) + 1), 1)
    return tuple(result)


@shape_rule("expand")
def expand(env: Sizes, x: Var, shape: list[Any]) -> Shape:
    own = (1,) * (len(shape) - len(x.meta.shape)) + x.meta.shape
    wanted = tuple(old if env.holds("eq", new, -1) else new for old, new in zip(own, shape))
    return tuple(new if old == 1 else _same(env, old, new) for old, new in zip(own, wanted))


@shape_rule("tile")
def tile(env: Sizes, x: Var, repeats: list[Any]) -> Shape:
    rank = max(len(repeats), len(x.meta.shape))
    shape, counts = ((1,) * (rank - len(sizes)) + tuple(sizes) for sizes in (x.meta.shape, repeats))
    return tuple(size * count for size, count in zip(shape, counts))


@shape_rule("concat")
def concat(env: Sizes, xs: list[Var], axis: int) -> Shape | None:
    if len({len(x.meta.shape) for x in xs}) > 1:
        return None
    columns = list(zip(*(x.meta.shape for x in xs)))
    along = axis % len(columns)
    return tuple(
        sum(sizes) if at == along else [_same(env, size, sizes[0]) for size in sizes][-1]
        for at, sizes in enumerate(columns)
    )


@shape_rule("stack")
def stack(env: Sizes, xs: list[Var], axis: int) -> Shape:
    result = list(_broadcast(env, *map(_shape, xs)))
    result.insert(axis % (len(result) + 1), len(xs))
    return tuple(result)


@shape_rule("split")
def split(env: Sizes, x: Var, sections: list[Any], axis: int) -> list[Shape]:
    rest = x.meta.shape[axis] - sum(sections) - 1
    parts = [rest if env.holds("eq", size, -1) else size for size in sections]
    _same(env, sum(parts), x.meta.shape[axis])
    return [_replaced(x.meta.shape, axis, size) for size in parts]


@shape_rule("split_with_num")
def split_evenly(env: Sizes, x: Var, num: int, axis: int) -> list[Shape]:
    return split(env, x, [x.meta.shape[axis] // num] * num, axis)


@shape_rule("unbind", "unstack")
def unbind(env: Sizes, x: Var, axis: int, **rest: Any) -> list[Shape]:
    return [_replaced(x.meta.shape, axis)] * env.specialise(x.meta.shape[axis])


def _slice_length(env: Sizes, size: Any, start: Any, stop: Any, step: Any) -> Any:
    step = 1 if step is None else env.specialise(step)
    if step < 0:
        if start is None and stop is None:
            return (size - step - 1) // -step
        return len(
            range(*slice(*map(env.specialise, (start, stop, step))).indices(env.specialise(size)))
        )

    def clamp(end: Any) -> Any:
        if env.holds("lt", end, 0):
            return end + size if env.holds("ge", end + size, 0) else 0
        return end if env.holds("le", end, size) else size

    span = (size if stop is None else clamp(stop)) - (0 if start is None else clamp(start))
    return (span + step - 1) // step if env.holds("gt", span, 0) else 0


def _require_in_range(env: Sizes, index: Any, size: Any) -> None:
    if env.holds("lt", index, 0):
        env.holds("ge", index + size, 0)
    else:
        env.holds("lt", index, size)


@shape_rule("getitem")
def getitem(env: Sizes, x: Var, index: tuple[Any, ...]) -> Shape | None:
    arrays = [key for key in index if isinstance(key, Var | np.ndarray)]
    if any(isinstance(key, bool) for key in index) or any(
        isinstance(key, np.ndarray) and key.dtype.kind != "i" for key in arrays
    ):
        return None
    taken = sum(key is not None and key is not ... for key in index)
    sizes, result, places = list(x.meta.shape), [], []
    for key in index:
        if key is None:
            result.append(1)
        elif key is ...:
            result += [sizes.pop(0) for _ in range(len(x.meta.shape) - taken)]
        elif isinstance(key, slice):
            result.append(_slice_length(env, sizes.pop(0), key.start, key.stop, key.step))
        elif isinstance(key, Var | np.ndarray):
            sizes.pop(0)
            places += [len(result)] if _shape(key) else []
        else:
            _require_in_range(env, key, sizes.pop(0))
    at = places[0] if len(set(places)) == 1 else 0
    return (*result[:at], *_broadcast(env, (), *map(_shape, arrays)), *result[at:], *sizes)


@shape_rule("setitem")
def setitem(env: Sizes, x: Var, index: tuple[Any, ...], value: Any) -> Shape | None:
    if (part := getitem(env, x, index)) is None:
        return None
    _broadcast(env, part, _shape(value))
    return x.meta.shape


@shape_rule("slice")
def slice_(
    env: Sizes, x: Var, axes: list[int], starts: list[Any], ends: list[Any], **rest: Any
) -> Shape | None:
    result = list(x.meta.shape)
    for axis, start, end in zip(axes, starts, ends):
        result[axis] = _slice_length(env, result[axis], start, end, 1)
    return None if rest["decrease_axis"] else tuple(result)


@shape_rule("gather", "index_select")
def gather(env: Sizes, x: Var, index: Var, axis: int) -> Shape:
    return _replaced(x.meta.shape, axis, *index.meta.shape[:1])


@shape_rule("gather_nd")
def gather_nd(env: Sizes, x: Var, index: Var) -> Shape:
    return (*index.meta.shape[:-1], *x.meta.shape[env.specialise(index.meta.shape[-1]) :])


@shape_rule("take_along_axis")
def take_along_axis(env: Sizes, x: Var, index: Var, axis: int) -> Shape:
    for at, (size, wanted) in enumerate(zip(x.meta.shape, index.meta.shape)):
        if at != axis % len(x.meta.shape):
            env.holds("eq", wanted, size) or env.holds("lt", wanted, size)
    return index.meta.shape


@shape_rule("embedding")
def embedding(env: Sizes, x: Var, weight: Var, **rest: Any) -> Shape:
    return (*x.meta.shape, weight.meta.shape[1])


@shape_rule("one_hot")
def one_hot(env: Sizes, x: Var, num_classes: int) -> Shape:
    return (*x.meta.shape, num_classes)


@shape_rule("sequence_mask")
def sequence_mask(env: Sizes, x: Var, maxlen: Any, dtype: Any) -> Shape:
    return (*x.meta.shape, maxlen)


@shape_rule("topk")
def topk(env: Sizes, x: Var, k: int, axis: int, **rest: Any) -> list[Shape]:
    env.holds("ge", x.meta.shape[axis], k)
    return [_replaced(x.meta.shape, axis, k)] * 2


@shape_rule("argsort")
def argsort(env: Sizes, x: Var, **rest: Any) -> list[Shape]:
    return [x.meta.shape] * 2


@shape_rule("cross_entropy_with_softmax")
def cross_entropy(env: Sizes, x: Var, label: Var, axis: int, soft_label: bool, **rest: Any) -> Any:
    loss = _replaced(x.meta.shape, axis, 1)
    for size, wanted in zip(label.meta.shape, x.meta.shape if soft_label else loss):
        _same(env, size, wanted)
    return [x.meta.shape, loss]


def _per_channel(env: Sizes, channels: Any, operands: dict[str, Any]) -> None:
    for operand in operands.values():
        if isinstance(operand, Var) and operand.meta.shape not in ((), (1,)):
            _same(env, product(operand.meta.shape), channels)


@shape_rule("layer_norm")
def layer_norm(env: Sizes, x: Var, begin_norm_axis: int, **rest: Any) -> Shape:
    _per_channel(env, product(x.meta.shape[begin_norm_axis:]), rest)
    return x.meta.shape


@shape_rule("batch_norm", "group_norm", "instance_norm", "prelu")
def channel_wise(env: Sizes, x: Var, data_format: str = "NCHW", **rest: Any) -> Shape | None:
    _per_channel(env, env.specialise(x.meta.shape[1 if data_format[1] == "C" else -1]), rest)
    return None if rest.get("mode") == "element" else x.meta.shape


def _spatial(
    env: Sizes, x: Var, data_format: str, paddings: list[Any], algorithm: str
) -> tuple[Shape, list[Any], Callable[[Any, list[Any]], Shape]]:
    """An image's sides, their total paddings, and a way to make a shape from channels and sides."""
    shape, last = x.meta.shape, data_format[1] != "C"
    pads = [env.specialise(pad) for pad in paddings]
    totals = [2 * pad for pad in pads] if len(pads) == 2 else [sum(pads[:2]), sum(pads[2:])]
    channels = env.specialise(shape[-1 if last else 1])

    def assemble(count: Any, sides: list[Any]) -> Shape:
        count = count or channels
        return (shape[0], *sides, count) if last else (shape[0], count, *sides)

    return shape[1:3] if last else shape[2:], [0, 0] if algorithm == "VALID" else totals, assemble


@shape_rule("conv2d", "depthwise_conv2d")
def convolution(env: Sizes, x: Var, weight: Var, strides: list[int], **p: Any) -> Shape:
    sides, pads, assemble = _spatial(
        env, x, p["data_format"], p["paddings"], p["padding_algorithm"]
    )
    count, _, *kernel = map(env.specialise, weight.meta.shape)
    if p["padding_algorithm"] == "SAME":
        return assemble(count, [(side + step - 1) // step for side, step in zip(sides, strides)])
    spans = [
        side + pad - d * (k - 1) - 1 for side, pad, d, k in zip(sides, pads, p["dilations"], kernel)
    ]
    return assemble(count, [span // step + 1 for span, step in zip(spans, strides)])


@shape_rule("conv2d_transpose", "depthwise_conv2d_transpose")
def transposed_convolution(env: Sizes, x: Var, weight: Var, strides: list[int], **p: Any) -> Any:
    if p["output_size"] or p["padding_algorithm"] == "SAME":
        return None
    sides, pads, assemble = _spatial(
        env, x, p["data_format"], p["paddings"], p["padding_algorithm"]
    )
    _, count, *kernel = map(env.specialise, weight.meta.shape)
    rows = zip(sides, strides, pads, p["dilations"], kernel, p["output_padding"] or (0, 0))
    grown = [
        (side - 1) * step - pad + d * (k - 1) + 1 + more for side, step, pad, d, k, more in rows
    ]
    return assemble(count * p["groups"], grown)


@shape_rule("pool2d")
def pool(env: Sizes, x: Var, kernel_size: list[int], strides: list[int], **p: Any) -> Shape:
    sides, pads, assemble = _spatial(
        env, x, p["data_format"], p["paddings"], p["padding_algorithm"]
    )
    if p["global_pooling"] or p["adaptive"]:
        return assemble(None, [1, 1] if p["global_pooling"] else kernel_size)
    if p["padding_algorithm"] == "SAME":
        return assemble(None, [(side + step - 1) // step for side, step in zip(sides, strides)])
    result = []
    for side, pad, window, step in zip(sides, pads, kernel_size, strides):
        env.holds("ge", side + pad, window)
        result.append((side + pad - window + (step - 1) * p["ceil_mode"]) // step + 1)
    return assemble(None, result)


@shape_rule("bilinear_interp", "nearest_interp", "bicubic_interp")
def interpolate(env: Sizes, x: Var, scale: list[Any], out_h: Any, out_w: Any, **p: Any) -> Any:
    if p["out_size"] or p["size_tensor"] or p["scale_tensor"]:
        return None
    sides, _, assemble = _spatial(env, x, p["data_format"], [0, 0], "")
    if not scale:
        return assemble(None, [out_h, out_w])
    factors = [env.specialise(factor) for factor in scale]
    if any(factor % 1 for factor in factors):
        return None
    return assemble(None, [side * int(factor) for side, factor in zip(sides, factors)])


@shape_rule("pad")
def pad(env: Sizes, x: Var, paddings: list[Any], **rest: Any) -> Shape | None:
    if not all(env.holds("ge", size, 0) for size in paddings):
        return None
    return tuple(size + sum(paddings[2 * at : 2 * at + 2]) for at, size in enumerate(x.meta.shape))


@shape_rule("pad3d")
def pad3d(env: Sizes, x: Var, paddings: list[Any], mode: str, data_format: str, **rest: Any) -> Any:
    ends = [*paddings[4:], *paddings[2:4], *paddings[:2]]
    ends = [0] * 4 + ends if data_format == "NCDHW" else [0, 0, *ends, 0, 0]
    if mode != "constant":
        for at, size in enumerate(ends):
            env.holds("lt", size, x.meta.shape[at // 2])
    return pad(env, x, ends)


@shape_rule("rnn")
def recurrent(env: Sizes, x: Var, state: list[Var], lengths: Var | None, **p: Any) -> Any:
    steps, batch, width = x.meta.shape
    env.specialise(width)
    for part in state:
        _same(env, part.meta.shape[1], batch)
    output = (steps, batch, p["hidden_size"] * (2 if p["bidirectional"] else 1))
    return None if lengths else [output, None, *(part.meta.shape for part in state)]
