"""For each old op of the table, a function that draws its inputs and attributes.

Arrays and lists of them are inputs. `outputs` counts the tensors of the op's list outputs.
"""

import math
import random

import numpy as np
from saved.legacy.writing import TYPES, Typed

from sotjit.saved.legacy import table

NUMBERS = ("float32",) * 4 + ("float64", "int32", "int64")
ANY = (*NUMBERS, "bool")


class Draw:
    """The variants of a seed differ only in the batch size `n`, and in data."""

    def __init__(self, seed, variant=0):
        self.form, self.data = random.Random(seed), np.random.default_rng([seed, variant])
        self.n = self.whole(1, 3) + variant
        self.has_ties = self.whole(0, 3) == 0

    def pick(self, *choices):
        return self.form.choice(choices)

    def flag(self):
        return self.pick(False, True)

    def whole(self, low, high):
        return self.form.randint(low, high)

    def wholes(self, count, low, high):
        return [self.whole(low, high) for _ in range(count)]

    def number(self, low=-2.0, high=2.0):
        return (
            round(self.form.uniform(low, high), self.pick(0, 3))
            if low < 0
            else (round(self.form.uniform(low, high), 3))
        )

    def shape(self, least=1, most=4):
        rank = self.whole(least, most)
        return [self.n, *self.wholes(rank - 1, 1, 5)] if rank else []

    def x(self, shape=None, dtype="float32", low=None, high=None):
        shape = self.shape(0) if shape is None else shape
        dtype = dtype if isinstance(dtype, str) else self.pick(*dtype)
        if low is not None:
            return np.asarray(self.data.uniform(low, high, shape)).astype(dtype)
        data = np.asarray(self.data.standard_normal(shape) * (2 if "float" in dtype else 5))
        data = np.round(data * 2) / 2 if self.has_ties else data
        if "complex" in dtype:
            data = data + 1j * self.data.standard_normal(shape)
        return np.asarray(data > 0 if dtype == "bool" else data).astype(dtype)

    def positive(self, shape=None, dtype="float32"):
        return self.x(shape, dtype, 1, 4)

    def index(self, shape, size, dtype=("int64", "int32")):
        return self.x(shape, dtype, 0, size)

    def axis(self, x, extra=0):
        return self.whole(-x.ndim - extra, max(x.ndim + extra - 1, 0))

    def axes(self, x, least=1):
        chosen = self.form.sample(range(x.ndim), self.whole(min(least, x.ndim), x.ndim))
        return [axis - x.ndim * self.flag() for axis in chosen]

    def dtype(self, names=NUMBERS):
        return TYPES[self.pick(*names)]

    def maybe(self, **inputs):
        return inputs if self.flag() else {}

    def numbers(self, values, attribute, tensor=None, tensors=None, decoy=None):
        """As an attribute, as a tensor or as a list of them. The last two win over the first."""
        forms = [{tensor: np.array(values, "int32")}] if tensor else []
        forms += [{tensors: [np.array([n], "int32") for n in values]}] if tensors else []
        if not forms or values == [] or self.flag():
            return {attribute: values}
        given = self.pick(*forms, {k: v for form in forms for k, v in form.items()})
        if decoy is None:
            decoy = [-1] * len(values) if isinstance(values, list) else 0
        return {attribute: decoy} | given

    def scalar(self, value, attribute, tensor, dtype="float32"):
        return (
            {attribute: value}
            if self.flag()
            else {attribute: 1.0, tensor: np.array([value], dtype)}
        )

    def image(self, channels, rank=2, layouts=("NCHW", "NCHW", "NHWC")):
        layout, sides = self.pick(*layouts), self.wholes(rank, 5, 9)
        is_last = layout.endswith("C")
        return self.x([self.n, *sides, channels] if is_last else [self.n, channels, *sides]), layout

    def boxes(self, *shape):
        corners = self.x([*shape, 2], low=0, high=20)
        return np.concatenate([corners, corners + self.x([*shape, 2], low=1, high=20)], -1)


SAMPLES = {}


def sample(ops):
    def enter(function):
        SAMPLES.update(dict.fromkeys(ops.split(), function))
        return function

    return enter


def longs(values):
    return Typed("LONGS", longs=values)


def unary(ops, dtype="float32", low=None, high=None, name="X", **ranges):
    sample(ops)(
        lambda d: {name: d.x(None, dtype, low, high)} | {k: d.number(*v) for k, v in ranges.items()}
    )


def along_axis(ops, name="axis", dtype="float32", flags="", **others):
    @sample(ops)
    def draw(d):
        x = d.x(d.shape(), dtype)
        return {"X": x, name: d.axis(x)} | {flag: d.flag() for flag in flags.split()} | others


def pair(ops, dtype="float32", names="X Y", broadcasts=True):
    @sample(ops)
    def draw(d):
        x = d.x(d.shape(), dtype)
        shape = x.shape[d.whole(0, x.ndim) :] if broadcasts else x.shape
        return dict(zip(names.split(), (x, d.x(shape, x.dtype.name))))


# Element by element

unary("asinh atan cos cosh erf logsigmoid relu sigmoid silu sin sinh")
unary("softsign tanh tanh_shrink trunc mean l1_norm squared_l2_norm isfinite_v2 isinf_v2 isnan_v2")
unary("abs sign square ceil floor round exp expm1", NUMBERS)
unary("assign share_data is_empty", ANY)
unary("shape size", ANY, name="Input")
unary("where_index", ANY, name="Condition")
unary("acos asin atanh erfinv tan", low=-0.9, high=0.9)
unary("acosh digamma lgamma log log10 log1p log2 reciprocal rsqrt sqrt", low=1, high=9)
unary("angle as_real conj imag real", "complex64")
unary("bitwise_not", ("int32", "int64", "bool"))
unary("logical_not", ("bool", "bool", "float32"))
unary("i0 i0e i1 i1e", name="x")
unary("brelu", t_min=(-2, 0), t_max=(0.5, 3))
unary("celu elu", alpha=(0.2, 2))
unary("leaky_relu", alpha=(-2, 2))
unary("hard_shrink relu6", threshold=(0.1, 7))
unary("mish", threshold=(1, 20))
unary("thresholded_relu", threshold=(0, 2), value=(-1, 1))
unary("hard_sigmoid", slope=(0.1, 1), offset=(0, 1))
unary("hard_swish", threshold=(4, 7), scale=(4, 7), offset=(2, 4))
unary("swish", beta=(0.5, 2))
unary("logit", low=0, high=1, eps=(0.001, 0.2))
unary("selu", scale=(1.01, 2), alpha=(0, 2))
unary("softplus", beta=(0.5, 2), threshold=(1, 20))
unary("softshrink", **{"lambda": (0, 1)})
unary("stanh", scale_a=(-2, 2), scale_b=(-2, 2))
unary("clip_by_norm", max_norm=(0.5, 9))
pair("bitwise_and bitwise_or bitwise_xor", ("int32", "int64", "bool"))
pair("logical_and logical_or logical_xor", ("bool", "bool", "int32"))
pair("complex elementwise_fmax elementwise_fmin elementwise_heaviside kron")
pair("equal not_equal less_than less_equal greater_than greater_equal", NUMBERS)
pair("equal_all", NUMBERS, broadcasts=False)
pair("atan2", names="X1 X2", broadcasts=False)
pair("nextafter", names="x y", broadcasts=False)


def _aligned(d, make, dtypes):
    shape, dtype = d.shape(0), d.pick(*dtypes)
    start = d.whole(0, len(shape))
    end = d.pick(len(shape), d.whole(start, len(shape)))
    part = [d.pick(n, n, n, 1) for n in shape[start:end]]
    shape = [d.pick(n, n, n, n, 1) for n in shape]
    part += [1] * (0 < start < end == len(shape) and d.whole(0, 3) == 0)
    operands = make(shape, dtype), make(part, dtype)
    axis = d.pick(-1, start) if end == len(shape) else start
    return dict(zip(d.pick("XY", "XY", "YX"), operands), axis=axis)


@sample("elementwise_add elementwise_sub elementwise_mul elementwise_max elementwise_min")
def _(d):
    return _aligned(d, d.x, NUMBERS)


@sample("elementwise_div elementwise_floordiv elementwise_mod")
def _(d):
    signed = lambda *args: np.asarray(d.positive(*args) * d.pick(1, -1))
    return _aligned(d, signed, NUMBERS)


sample("elementwise_pow")(lambda d: _aligned(d, d.positive, NUMBERS))
sample("as_complex")(lambda d: {"X": d.x([*d.shape(), 2])})
sample("gelu")(lambda d: {"X": d.x(), "approximate": d.flag()})
sample("increment")(lambda d: {"X": d.x([1], NUMBERS), "step": d.number()})
sample("lerp")(lambda d: {"X": (x := d.x()), "Y": d.x(x.shape), "Weight": d.x(x.shape[-1:])})
sample("pow")(
    lambda d: {"X": d.positive(None, NUMBERS)} | d.scalar(d.number(0, 3), "factor", "FactorTensor")
)
sample("rrelu")(lambda d: {"X": d.x(), "lower": 0.1, "upper": d.number(0.2, 1), "is_test": True})
sample("sum")(lambda d: {"X": [(x := d.x()), *(d.x(x.shape) for _ in range(d.whole(0, 3)))]})


@sample("cast")
def _(d):
    x = d.x(None, ANY)
    return {"X": x, "in_dtype": d.pick(TYPES[x.dtype.name], 5), "out_dtype": d.dtype(ANY)}


@sample("clip")
def _(d):
    x = d.x(None, NUMBERS)
    low = d.scalar(d.number(-3, 0), "min", "Min", x.dtype)
    return {"X": x} | low | d.scalar(d.number(1, 3), "max", "Max", x.dtype)


@sample("dropout")
def _(d):
    mode = d.pick("downgrade_in_infer", "upscale_in_train")
    options = {"dropout_prob": d.pick(0.0, 0.3, 0.5, 1.0), "dropout_implementation": mode}
    return {"X": d.x(d.shape(2)), "is_test": d.flag(), "fix_seed": d.flag()} | options


@sample("prelu")
def _(d):
    (x, layout), mode = d.image(3), d.pick("all", "channel", "element")
    alpha = d.x({"all": [1], "channel": [3], "element": [1, *x.shape[1:]]}[mode])
    return {"X": x, "Alpha": alpha, "mode": mode, "data_format": layout}


@sample("scale")
def _(d):
    options = {"bias": d.number(), "bias_after_scale": d.flag()}
    return {"X": d.x(None, NUMBERS)} | options | d.scalar(d.number(), "scale", "ScaleTensor")


@sample("where")
def _(d):
    x = d.x(None, NUMBERS)
    return {"Condition": d.x(x.shape, "bool"), "X": x, "Y": d.x(x.shape, x.dtype.name)}


# New tensors


def _constants(d, shape, dtype):
    values = [d.whole(-9, 9) for _ in range(math.prod(shape))]
    if dtype == "float32":
        return {"fp32_values": [n / 3 for n in values]}
    return {"int32_values": values} if dtype == "int32" else {"int64_values": longs(values)}


@sample("assign_value")
def _(d):
    shape, dtype = d.wholes(d.whole(1, 3), 1, 3), d.pick("float32", "int32", "int64")
    return {"shape": shape, "dtype": TYPES[dtype]} | _constants(d, shape, dtype)


def _filling(d):
    text = d.pick("", "", "3", "-2.5", "16777217", "0.1")
    return {"value": d.number(), "str_value": text, "dtype": d.dtype(ANY), "force_cpu": d.flag()}


@sample("fill_constant")
def _(d):
    options = _filling(d)
    if d.whole(0, 3) == 0:
        options |= {"ValueTensor": d.x([1], NUMBERS)}
    shape = d.numbers(d.wholes(d.whole(0, 3), 1, 4), "shape", "ShapeTensor", "ShapeTensorList")
    return options | shape | {"shape": longs(shape["shape"])}


@sample("fill_constant_batch_size_like")
def _(d):
    x, shape = d.x(d.shape()), d.wholes(d.whole(1, 3), 1, 4)
    axes = {"input_dim_idx": d.whole(0, x.ndim - 1), "output_dim_idx": d.whole(0, len(shape) - 1)}
    return {"Input": x, "shape": shape} | axes | _filling(d)


@sample("fill_any_like")
def _(d):
    return {"X": d.x(None, ANY), "value": d.number(), "dtype": d.pick(-1, d.dtype(ANY))}


@sample("eye")
def _(d):
    rows, columns = (Typed("LONG", l=n) for n in (d.whole(1, 4), d.pick(-1, 2, 5)))
    return {"num_rows": rows, "num_columns": columns, "dtype": d.dtype()}


@sample("linspace")
def _(d):
    ends = {"Start": d.x([1]), "Stop": d.x([1])}
    return ends | {"Num": np.int32([d.n + d.whole(0, 4)]), "dtype": d.dtype(NUMBERS[:5])}


@sample("range")
def _(d):
    dtype, sign = d.pick(*NUMBERS), d.pick(1, -1)
    numbers = {"Start": d.whole(-2, 1), "End": d.n + 4.5, "Step": d.pick(1, 2, 1.5)}
    return {name: np.array([n * sign]).astype(dtype) for name, n in numbers.items()}


@sample("one_hot_v2")
def _(d):
    return {"X": d.index(d.shape(), 4)} | d.numbers(
        d.whole(4, 6), "depth", "depth_tensor", decoy=-1
    )


@sample("sequence_mask")
def _(d):
    length = d.pick({"maxlen": -1}, d.numbers(d.whole(3, 6), "maxlen", "MaxLenTensor", decoy=-1))
    return {"X": d.x(d.shape(1, 2), ("int32", "int64"), 1, 5), "out_dtype": d.dtype(ANY)} | length


@sample("empty")
def _(d):
    return {"ShapeTensor": np.int32(d.shape()), "dtype": d.dtype()}


@sample("uniform_random")
def _(d):
    return {"ShapeTensor": np.int64(d.shape()), "min": d.number(-3, 0), "max": 2.0, "seed": 7}


@sample("gaussian_random")
def _(d):
    return {"ShapeTensor": np.int64(d.shape()), "mean": d.number(), "std": 2.0, "seed": 7}


# Moving elements


@sample("broadcast_tensors")
def _(d):
    return {"X": [d.x([d.n, 1, 3]), d.x([d.whole(1, 4), 1])], "outputs": 2}


@sample("channel_shuffle")
def _(d):
    x, layout = d.image(6)
    return {"X": x, "groups": d.pick(1, 2, 3), "data_format": layout}


@sample("pixel_shuffle")
def _(d):
    x, layout = d.image(36, 2, PLANES)
    return {"X": x, "upscale_factor": d.whole(1, 3), "data_format": layout}


@sample("pixel_unshuffle")
def _(d):
    options = {"downscale_factor": d.whole(1, 3), "data_format": d.pick("NCHW", "NHWC")}
    return {"X": d.x([d.n, 6, 6, 6])} | options


@sample("temporal_shift")
def _(d):
    options = {"shift_ratio": d.pick(0.25, 0.125), "data_format": d.pick("NCHW", "NHWC")}
    return {"X": d.x([d.n * 2, 8, 2, 8]), "seg_num": 2} | options


sample("shuffle_channel")(lambda d: {"X": d.x([d.n, 6, 2, 3]), "group": d.pick(1, 2, 3)})


@sample("concat")
def _(d):
    x = d.x(d.shape(), ANY)
    axis = d.axis(x)
    other = np.repeat(d.x(x.shape, x.dtype.name), d.whole(0, 2), axis)
    return {"X": [x, other, x][: d.whole(1, 3)]} | d.numbers(axis, "axis", "AxisTensor")


@sample("crop_tensor")
def _(d):
    shape = d.numbers([1, d.whole(1, 3)], "shape", "Shape", "ShapeTensor")
    offsets = d.numbers([0, d.whole(0, 2)], "offsets", "Offsets", "OffsetsTensor")
    return {"X": d.x([d.n, 5])} | shape | offsets


@sample("diag_embed")
def _(d):
    return {"Input": d.x(d.shape()), "offset": d.whole(-1, 1), "dim1": d.pick(0, -2), "dim2": -1}


@sample("diag_v2")
def _(d):
    return {"X": d.x([d.n + 1, 3][: d.whole(1, 2)]), "offset": d.whole(-1, 1), "padding_value": 2.0}


@sample("diagonal trace")
def _(d):
    return {"Input": d.x([d.n + 1, 3, 4]), "offset": d.whole(-1, 1), "axis2": d.pick(1, -1)}


@sample("expand")
def _(d):
    x = d.x(d.shape(), ANY)
    times = d.wholes(x.ndim, 1, 3)
    return {"X": x} | d.numbers(times, "expand_times", "ExpandTimes", "expand_times_tensor")


@sample("tile")
def _(d):
    times = d.wholes(d.whole(1, 4), 1, 3)
    times = d.numbers(times, "repeat_times", "RepeatTimes", "repeat_times_tensor")
    return {"X": d.x(None, ANY)} | times


@sample("expand_v2")
def _(d):
    shape = [*d.wholes(d.whole(0, 2), 1, 3), -1, d.whole(1, 4), d.pick(-1, 3)]
    shape = d.numbers(shape, "shape", "Shape", "expand_shapes_tensor")
    return {"X": d.x([d.n, 1, 3], ANY)} | shape


@sample("expand_as_v2")
def _(d):
    y = d.x([d.n, 4, 3])
    if d.flag():
        return {"X": d.x([1, 3], NUMBERS), "target_shape": [2, 4, 3]}
    return {"X": d.x([1, 3]), "Y": y, "target_shape": [-1, 4, 3]}


sample("flatten2")(lambda d: {"X": (x := d.x(d.shape(), NUMBERS)), "axis": d.whole(0, x.ndim)})
sample("flip reverse")(lambda d: {"X": (x := d.x(d.shape(), NUMBERS)), "axis": d.axes(x)})
sample("meshgrid")(lambda d: {"X": [d.x([d.n]), d.x([3])], "outputs": 2})
sample("overlap_add")(lambda d: {"X": d.x([d.n, 4, 3]), "hop_length": d.whole(1, 4)})
sample("frame")(lambda d: {"X": d.x([d.n, 9]), "frame_length": 4, "hop_length": d.whole(1, 4)})
sample("stack")(lambda d: {"X": [(x := d.x(None, NUMBERS)), x + x], "axis": d.axis(x, 1)})
sample("tril_triu")(lambda d: {"X": d.x(d.shape(2)), "diagonal": d.whole(-2, 2), "lower": d.flag()})
sample("unbind")(lambda d: {"X": d.x([d.n, 3, 3]), "axis": d.pick(1, 2, -1), "outputs": 3})
sample("unstack")(lambda d: SAMPLES["unbind"](d) | {"num": 3})


@sample("flatten_contiguous_range")
def _(d):
    x = d.x(d.shape(), NUMBERS)
    start = d.whole(0, x.ndim - 1)
    return {"X": x, "start_axis": start, "stop_axis": d.pick(-1, d.whole(start, x.ndim - 1))}


@sample("unfold")
def _(d):
    sizes = {name: d.wholes(2, 1, 2) for name in ("kernel_sizes", "strides", "dilations")}
    return {"X": d.x([d.n, 2, 5, 6]), "paddings": d.wholes(4, 0, 1)} | sizes


@sample("fold")
def _(d):
    sizes = {"output_sizes": [4, 5], "kernel_sizes": [2, 2], "strides": [1, 1], "dilations": [1, 1]}
    return {"X": d.x([d.n, 8, 12]), "paddings": [0] * 4} | sizes


@sample("pad")
def _(d):
    x = d.x(d.shape(), NUMBERS)
    return {"X": x, "paddings": d.wholes(2 * x.ndim, 0, 2), "pad_value": d.number()}


@sample("pad3d")
def _(d):
    x, layout = d.image(2, 3, ("NCDHW", "NDHWC"))
    mode = d.pick("constant", "reflect", "replicate", "circular")
    paddings = d.numbers(d.wholes(6, 0, 2), "paddings", "Paddings", decoy=[0] * 6)
    return {"X": x, "mode": mode, "value": d.number(), "data_format": layout} | paddings


@sample("repeat_interleave")
def _(d):
    counts = d.pick({"Repeats": d.whole(1, 3)}, {"RepeatsTensor": np.int32(d.wholes(3, 1, 3))})
    return {"X": d.x([d.n, 3], NUMBERS), "dim": 1} | counts


@sample("reshape reshape2")
def _(d):
    shape = d.pick([0, -1], [-1, 3, 4], [0, 0, 2, 3], [-1], [0, 12, 1], [2, -1])
    return {"X": d.x([d.n, 2, 6], ANY)} | d.numbers(shape, "shape", "Shape", "ShapeTensor", [-1])


@sample("roll")
def _(d):
    x = d.x(d.shape(), NUMBERS)
    axes = d.axes(x, least=0)
    shifts = d.wholes(len(axes) or 1, -4, 4)
    given = d.pick({"shifts": longs(shifts)}, {"ShiftsTensor": np.int64(shifts)})
    return {"X": x, "axis": longs(axes)} | given


def _bounds(d, steps=False):
    """Some axes of a tensor, with a start, an end and a step for each, and those to drop."""
    x = d.x([d.n + 1, *d.wholes(d.whole(0, 3), 3, 6)], NUMBERS)
    axes = sorted(axis % x.ndim for axis in d.axes(x))
    dropped = [axis for axis in axes if d.whole(0, 2) == 0]
    spans = [(0, 2**31 - 1, 1), (1, 9, 1), (0, -1, 1), (-2, 100, 1), (-99, 2, 1)]
    spans += [(0, 9, 2), (-1, 0, -1), (9, -99, -2)] * steps
    single = (0, 1, 1), (1, 2, 1), (-1, 2**31 - 1, 1), (-2, -1, 1)
    chosen = [d.pick(*single if axis in dropped else spans) for axis in axes]
    return x, axes, dropped, [list(each) for each in zip(*chosen)]


def _slicing(d, steps):
    x, axes, dropped, columns = _bounds(d, steps)
    given = {"Input": x, "axes": axes, "decrease_axis": dropped}
    for name, values in zip(("Starts", "Ends", "Strides")[: 2 + steps], columns):
        given |= d.numbers(values, name.lower(), f"{name}Tensor", f"{name}TensorList")
    has_tensors = any("Tensor" in name for name in given)
    return given | {"infer_flags": [-1 if has_tensors else 1] * len(axes)}


sample("slice")(lambda d: _slicing(d, steps=False))
sample("strided_slice")(lambda d: _slicing(d, steps=True))


@sample("set_value")
def _(d):
    x, axes, dropped, columns = _bounds(d, steps=True)
    x = x.astype(dtype := d.pick("float32", "int32", "int64"))
    given = {
        "Input": x,
        "axes": longs(axes),
        "decrease_axes": longs(dropped),
        "dtype": TYPES[dtype],
    }
    for name, values in zip(("Starts", "Ends", "Steps"), columns):
        given |= d.numbers(values, name.lower(), None, f"{name}TensorList")
        given[name.lower()] = longs(given[name.lower()])
    shape = [1] if x.ndim - 1 in axes or x.ndim == 1 else [d.pick(1, x.shape[-1])]
    constant = _constants(d, shape, dtype) | {"shape": longs(shape)}
    return given | d.pick(constant, {"ValueTensor": d.x(shape, dtype)})


@sample("split")
def _(d):
    sections = d.pick([1, 2, 3], [2, -1, 1])
    parts = d.pick({"num": 3}, d.numbers(sections, "sections", None, "SectionsTensorList"))
    axis = d.numbers(d.pick(1, 2, -1), "axis", "AxisTensor")
    return {"X": d.x([d.n, 6, 6], NUMBERS), "outputs": 3} | parts | axis


@sample("squeeze2")
def _(d):
    x = d.x([d.n, *d.wholes(d.whole(0, 3), 1, 2)], ANY)
    return {"X": x, "axes": d.axes(x, least=0)}


@sample("unsqueeze2")
def _(d):
    x = d.x(None, ANY)
    axes = [d.axis(x, extra) for extra in range(1, d.whole(2, 3))]
    return {"X": x} | d.numbers(axes, "axes", "AxesTensor", "AxesTensorList", [])


@sample("transpose transpose2")
def _(d):
    x = d.x(d.shape(), ANY)
    order = d.form.sample(range(x.ndim), x.ndim)
    return {"X": x, "axis": order, "data_format": d.pick("AnyLayout", "NCHW")}


# Indices


@sample("gather")
def _(d):
    index = d.index(d.pick([d.n], [d.n, 1], []), 3)
    return {"X": d.x([3, 4, 3], NUMBERS), "Index": index} | d.numbers(d.whole(0, 2), "axis", "Axis")


@sample("lookup_table")
def _(d):
    ids, padding = d.index([*d.shape(1, 2), 1], 5, "int64"), Typed("LONG", l=d.whole(-1, 4))
    return {"Ids": ids, "W": d.x([5, 3]), "padding_idx": padding, "is_sparse": d.flag()}


@sample("lookup_table_v2")
def _(d):
    padding = Typed("LONG", l=d.whole(-1, 4))
    return {"Ids": d.index(d.shape(), 5), "W": d.x([5, 3]), "padding_idx": padding}


@sample("index_put")
def _(d):
    indices = [np.int64([0, 2]), d.index([2], 3, "int64")]
    return {"x": d.x([3, 3, d.n]), "indices": indices, "value": d.x([1]), "accumulate": d.flag()}


@sample("put_along_axis")
def _(d):
    tensors = {"Input": d.x([d.n, 4]), "Index": d.index([d.n, 2], 4), "Value": d.x([d.n, 2])}
    return tensors | {"Axis": 1, "Reduce": d.pick("assign", "add", "mul", "multiply")}


@sample("scatter")
def _(d):
    tensors = {"X": d.x([4, 3]), "Ids": d.index([d.n], 4), "Updates": d.x([d.n, 3])}
    return tensors | {"overwrite": d.flag()}


@sample("searchsorted")
def _(d):
    tensors = {"SortedSequence": np.sort(d.x([5])), "Values": d.x(d.shape())}
    return tensors | {"out_int32": d.flag(), "right": d.flag()}


SAMPLES |= {
    "gather_nd": lambda d: {"X": d.x([3, 4, 3]), "Index": d.index([d.n, d.whole(1, 3)], 3)},
    "gather_tree": lambda d: {k: d.index([4, d.n, 3], 3, "int64") for k in ("Ids", "Parents")},
    "index_add": lambda d: dict(
        X=d.x([d.n, 4]), Index=d.index([2], 4), AddValue=d.x([d.n, 2]), axis=d.pick(1, -1)
    ),
    "index_sample": lambda d: {"X": d.x([d.n, 4], NUMBERS), "Index": d.index([d.n, 3], 4)},
    "index_select": lambda d: {"X": d.x([3, 4]), "Index": d.index([d.n], 3), "dim": d.whole(-2, 1)},
    "masked_select": lambda d: {"X": (x := d.x(d.shape())), "Mask": d.x(x.shape, "bool")},
    "multiplex": lambda d: dict(
        X=[d.x([d.n, 3]), d.x([d.n, 3])], Ids=d.index([d.n, 1], 2, "int32")
    ),
    "scatter_nd_add": lambda d: dict(
        X=d.x([4, 3]), Index=d.index([d.n, 1], 4), Updates=d.x([d.n, 3])
    ),
    "take_along_axis": lambda d: dict(Input=d.x([d.n, 4]), Index=d.index([d.n, 2], 4), Axis=1),
}

# Reductions, scans and sorts

along_axis("softmax log_softmax")
along_axis("argsort", dtype=NUMBERS, flags="descending")
along_axis("cumprod", "dim")
along_axis("cumsum", dtype=NUMBERS, flags="exclusive reverse")
along_axis("logcumsumexp", flags="exclusive reverse")
along_axis("kthvalue", flags="keepdim", k=1)
along_axis("mode", flags="keepdim")
along_axis("norm", flags="is_test", epsilon=1e-3)
sample("cummax cummin")(lambda d: {"x": (x := d.x(d.shape())), "axis": d.axis(x)})
sample("bincount")(lambda d: {"X": d.index([d.n], 5), "minlength": d.whole(0, 7)})
sample("dist")(lambda d: {"X": (x := d.x(d.shape())), "Y": d.x(x.shape), "p": d.pick(1.0, 2.0)})
sample("maxout")(lambda d: {"X": d.x([d.n, 6, 2, 6]), "groups": d.pick(2, 3), "axis": d.pick(1, 3)})


@sample("arg_max arg_min")
def _(d):
    x = d.x(d.shape(), NUMBERS)
    options = {"keepdims": d.flag(), "flatten": d.flag(), "dtype": d.pick(-1, 2, 3)}
    return {"X": x, "axis": Typed("LONG", l=d.axis(x))} | options


def _reduction(d, dtype):
    x = d.x(None, dtype)
    return {"X": x, "dim": d.axes(x, least=0), "keep_dim": d.flag(), "reduce_all": d.flag()}


sample("reduce_all reduce_any")(lambda d: _reduction(d, "bool"))
sample("reduce_max reduce_min reduce_prod")(lambda d: _reduction(d, NUMBERS))
sample("reduce_amax reduce_amin")(lambda d: _reduction(d, NUMBERS) | {"reduce_all": False})
sample("reduce_mean frobenius_norm")(lambda d: _reduction(d, "float32"))
sample("reduce_sum")(lambda d: _reduction(d, ANY) | {"out_dtype": d.pick(-1, -1, d.dtype())})


@sample("logsumexp")
def _(d):
    x = d.x(d.shape())
    return {"X": x, "axis": d.axes(x), "keepdim": d.flag(), "reduce_all": d.flag()}


@sample("p_norm")
def _(d):
    x, order = d.x(d.shape()), d.pick(0.0, 1.0, 2.0, 3.0, math.inf, -math.inf)
    return {"X": x, "porder": order, "axis": d.axis(x), "keepdim": d.flag(), "asvector": d.flag()}


@sample("top_k")
def _(d):
    x = d.x([d.n, d.pick(5, 40, 300)][d.whole(0, 1) :])
    return {"X": x} | d.numbers(d.whole(1, 5), "k", "K", decoy=1)


@sample("top_k_v2")
def _(d):
    x, options = d.x([d.n, 5, d.pick(5, 300)], NUMBERS), {"largest": d.flag(), "sorted": d.flag()}
    return (
        {"X": x, "axis": d.pick(1, 2, -1)} | options | d.numbers(d.whole(1, 5), "k", "K", decoy=1)
    )


@sample("unique")
def _(d):
    flags = {f"return_{name}": True for name in ("index", "inverse", "counts")}
    options = {"axis": d.pick([], [0]), "dtype": d.pick(2, 3), "is_sorted": True}
    return {"X": d.index(d.shape(), 3)} | flags | options


# Linear algebra and spectra


def _definite(d):
    x = d.x([d.n, 3, 3])
    return x @ x.transpose(0, 2, 1) + 9 * np.eye(3, dtype="float32")


def _product(d, flips_x, flips_y):
    batch = d.pick([], [d.n], [d.n, 2])
    x, y = d.x([*batch, 3, 4]), d.x([*d.pick([], batch), 4, 5])
    flips = {flips_x: d.flag(), flips_y: d.flag()}
    x, y = (np.swapaxes(m, -1, -2).copy() if f else m for m, f in zip((x, y), flips.values()))
    return {"X": d.pick(x, x, x, d.x([4])), "Y": d.pick(y, y, y, d.x([4]))} | flips


def _spectrum(d, dtype):
    options = {"normalization": d.pick("forward", "backward", "ortho"), "forward": d.flag()}
    return {"X": d.x([d.n, 4, 6], dtype), "axes": longs(d.pick([2], [1, 2]))} | options


@sample("mul")
def _(d):
    x, y = d.pick((1, [24]), (2, [12]), (2, [3, 4]), (3, [4]), (1, [6, 4]))
    tensors = {"X": d.x([d.n, 2, 3, 4]), "Y": d.x([*y, *d.wholes(d.whole(1, 2), 1, 5)])}
    return tensors | {"x_num_col_dims": x, "y_num_col_dims": len(y)}


@sample("fc")
def _(d):
    axis, rows = d.pick((1, 12), (2, 4))
    options = {"in_num_col_dims": axis, "activation_type": d.pick("", "relu")}
    bias = {"Bias": d.x(d.pick([5], [1, 5]))}
    return {"Input": d.x([d.n, 3, 4]), "W": d.x([rows, 5])} | bias | options


@sample("triangular_solve")
def _(d):
    flags = {name: d.flag() for name in ("upper", "transpose", "unitriangular")}
    return {"X": _definite(d), "Y": d.x([d.n, 3, 2])} | flags


SAMPLES |= {
    "addmm": lambda d: dict(
        Input=d.x([d.n, 4]), X=d.x([d.n, 3]), Y=d.x([3, 4]), Alpha=d.number(), Beta=d.number()
    ),
    "bilinear_tensor_product": lambda d: dict(
        X=d.x([d.n, 3]), Y=d.x([d.n, 4]), Weight=d.x([2, 3, 4]), **d.maybe(Bias=d.x([1, 2]))
    ),
    "bmm": lambda d: {"X": d.x([d.n, 2, 3]), "Y": d.x([d.n, 3, 4])},
    "cholesky": lambda d: {"X": _definite(d), "upper": d.flag()},
    "cross": lambda d: {"X": d.x([d.n, 3]), "Y": d.x([d.n, 3]), "dim": d.pick(1, -1, 9)},
    "determinant": lambda d: {"Input": _definite(d)},
    "dot": lambda d: {"X": (x := d.x(d.shape(1, 2))), "Y": d.x(x.shape)},
    "einsum": lambda d: dict(
        Operands=[d.x([d.n, 3]), d.x([3, 4])], equation=d.pick("ij,jk->ik", "ij,jk->k"), outputs=2
    ),
    "fft_c2c": lambda d: _spectrum(d, "complex64"),
    "fft_c2r": lambda d: _spectrum(d, "complex64") | {"last_dim_size": Typed("LONG", l=10)},
    "fft_r2c": lambda d: _spectrum(d, "float32") | {"onesided": d.flag()},
    "inverse": lambda d: {"Input": _definite(d)},
    "matmul": lambda d: _product(d, "transpose_X", "transpose_Y") | {"alpha": d.pick(1.0, 0.3)},
    "matmul_v2": lambda d: _product(d, "trans_x", "trans_y"),
    "matrix_power": lambda d: {"X": _definite(d), "n": d.whole(-1, 3)},
    "multi_dot": lambda d: {"X": [d.x([d.n, 3]), d.x([3, 4]), d.x([4, 2])]},
    "mv": lambda d: {"X": d.x([d.n, 3]), "Vec": d.x([3])},
    "solve": lambda d: {"X": _definite(d), "Y": d.x([d.n, 3, 2])},
}

# Layers

PLANES = "NCHW", "NHWC", "AnyLayout"
VOLUMES = "NCDHW", "NDHWC", "AnyLayout"


def _window(d, rank):
    paddings = d.wholes(d.pick(rank, rank, 2 * rank), 0, 1)
    algorithm = d.pick("EXPLICIT", "EXPLICIT", "SAME", "VALID")
    return {"strides": d.wholes(rank, 1, 2), "paddings": paddings, "padding_algorithm": algorithm}


def convolution(op, rank, layouts, groups=(1, 1, 2, 4)):
    @sample(op)
    def draw(d):
        (x, layout), count = d.image(4, rank, layouts), d.pick(*groups)
        first, given = d.pick(4, 8), _window(d, rank)
        shape = [first, 4 // count]
        if "transpose" in op:
            shape = [4, 1 if "depthwise" in op else first // count]
            given |= d.maybe(output_padding=[d.whole(0, n - 1) for n in given["strides"]])
        given |= {"dilations": d.pick([1] * rank, d.wholes(rank, 1, 2)), "use_cudnn": d.flag()}
        weight = d.x([*shape, *d.wholes(rank, 1, 3)])
        return {"Input": x, "Filter": weight, "groups": count, "data_format": layout} | given


convolution("conv2d", 2, PLANES)
convolution("conv2d_transpose", 2, PLANES)
convolution("depthwise_conv2d", 2, PLANES, [4])
convolution("depthwise_conv2d_transpose", 2, PLANES, [4])
convolution("conv3d", 3, VOLUMES)
convolution("conv3d_transpose", 3, PLANES)


def pooling(op, rank, layouts):
    @sample(op)
    def draw(d):
        x, layout = d.image(3, rank, layouts)
        given = {name: d.flag() for name in ("ceil_mode", "exclusive", "use_cudnn")}
        given |= {name: d.whole(0, 3) == 0 for name in ("global_pooling", "adaptive")}
        given |= {"pooling_type": d.pick("max", "avg"), "ksize": d.wholes(rank, 2, 3)}
        if given["global_pooling"]:
            given["ksize"] = [d.pick(-1, 1, 2)] * rank
        return {"X": x, "data_format": layout} | given | _window(d, rank)

    @sample(f"max_{op}_with_index")
    def indexed(d):
        given = {name: d.whole(0, 3) == 0 for name in ("global_pooling", "adaptive")}
        given |= {"strides": d.wholes(rank, 1, 2), "paddings": d.wholes(rank, 0, 1)}
        return {"X": d.image(2, rank, ["NCHW"])[0], "ksize": d.wholes(rank, 2, 3)} | given


pooling("pool2d", 2, PLANES)
pooling("pool3d", 3, VOLUMES)


def resizing(op, rank):
    @sample(op)
    def draw(d):
        (x, layout), sides = d.image(2, rank, PLANES), d.wholes(rank, 1, 12)
        factors = [d.pick(0.5, 2.0, 1.3, 0.7) for _ in sides]
        is_first = not op.endswith("v2")
        names = ("out_d", "out_h", "out_w")[-rank:]
        size = d.pick(
            dict(zip(names, sides)),
            {"scale": factors[0] if is_first else factors},
            {"OutSize": np.int32(sides)},
            {"SizeTensor": [np.int32([n]) for n in sides]},
            {"Scale": np.float32(factors[: 1 if is_first else d.pick(1, rank)])},
            # A smaller factor would make Paddle read past the end of the image.
            {"OutSize": np.int32(sides), "scale": 9.0 if is_first else [9.0] * rank},
        )
        given = {"align_corners": d.flag(), "align_mode": d.whole(0, 1), "data_layout": layout}
        given |= dict.fromkeys(names, -1) | size
        return {"X": x, "interp_method": op.partition("_")[0]} | given


for _op in "bilinear_interp nearest_interp bilinear_interp_v2 nearest_interp_v2".split():
    resizing(_op, 2)
resizing("bicubic_interp_v2", 2)
resizing("linear_interp_v2", 1)
resizing("trilinear_interp_v2", 3)


@sample("affine_channel")
def _(d):
    layout = d.pick(*PLANES)
    x = d.x([d.n, 3, 3, 3][: d.pick(2, 4)])
    return {"X": x, "Scale": d.x([3]), "Bias": d.x([3]), "data_layout": layout}


@sample("affine_grid")
def _(d):
    shape = d.numbers([2, 1, *d.wholes(2, 2, 5)], "output_shape", "OutputShape", decoy=[])
    return {"Theta": d.x([2, 2, 3]), "align_corners": d.flag()} | shape


@sample("batch_norm")
def _(d):
    x, layout = d.image(3, d.whole(0, 3))
    given = {name: d.x([3]) for name in ("Scale", "Bias", "Mean")} | {"Variance": d.positive([3])}
    given |= {"is_test": d.flag(), "use_global_stats": d.flag(), "momentum": d.number(0, 1)}
    return {"X": x, "epsilon": d.pick(1e-5, 1e-3), "data_layout": layout} | given


def _affine(d, size):
    return d.maybe(Scale=d.x([size])) | d.maybe(Bias=d.x([size])) | {"epsilon": d.pick(1e-5, 1e-3)}


@sample("group_norm")
def _(d):
    x, layout = d.image(6)
    return {"X": x, "groups": d.pick(1, 2, 3), "data_layout": layout} | _affine(d, 6)


@sample("instance_norm")
def _(d):
    return {"X": d.image(3, d.whole(1, 3), ["NCHW"])[0]} | _affine(d, 3)


@sample("layer_norm")
def _(d):
    x, axis = d.x([d.n, 3, 4, 5]), d.whole(1, 3)
    return {"X": x, "begin_norm_axis": axis} | _affine(d, math.prod(x.shape[axis:]))


@sample("deformable_conv_v1")
def _(d):
    tensors = {"Input": d.x([d.n, 2, 4, 4]), "Offset": d.x([d.n, 18, 4, 4])}
    return tensors | {"Filter": d.x([4, 2, 3, 3]), "paddings": [1, 1], "im2col_step": 1}


@sample("deformable_conv")
def _(d):
    return SAMPLES["deformable_conv_v1"](d) | {"Mask": d.x([d.n, 9, 4, 4])}


@sample("grid_sampler")
def _(d):
    given = {"mode": d.pick("bilinear", "nearest"), "align_corners": d.flag()}
    given |= {"padding_mode": d.pick("zeros", "border", "reflection")}
    return {"X": d.x([d.n, 2, 4, 5]), "Grid": d.x([d.n, 3, 2, 2], low=-1.5, high=1.5)} | given


@sample("rnn")
def _(d):
    mode, gates = d.pick(("LSTM", 4), ("GRU", 3), ("RNN_TANH", 1), ("RNN_RELU", 1))
    layers, ways, states = d.whole(1, 2), d.whole(1, 2), 1 + (mode == "LSTM")
    widths = [3 if layer == 0 else 4 * ways for layer in range(layers) for _ in range(ways)]
    weights = [d.x([gates * 4, n]) / 4 for width in widths for n in (width, 4)]
    weights += [d.x([gates * 4]) for _ in weights]
    given = {"mode": mode, "num_layers": layers, "is_bidirec": ways == 2, "is_test": d.flag()}
    given |= {
        "input_size": 3,
        "hidden_size": 4,
        "dropout_prob": d.pick(0.0, 0.5),
        "outputs": states,
    }
    given |= d.maybe(SequenceLength=d.x([d.n], "int32", 1, 6))
    first = [d.x([layers * ways, d.n, 4]) for _ in range(states)]
    return {"Input": d.x([5, d.n, 3]), "PreState": first, "WeightList": weights} | given


@sample("unpool")
def _(d):
    indices = np.broadcast_to(np.int32([[0, 3], [9, 14]]), [d.n, 2, 2, 2]).copy()
    given = {"ksize": [2, 2], "strides": [2, 2], "unpooling_type": "max", "output_size": [4, 4]}
    return {"X": d.x([d.n, 2, 2, 2]), "Indices": indices} | given


@sample("viterbi_decode")
def _(d):
    tensors = {"Input": d.x([d.n, 4, 5]), "Transition": d.x([5, 5])}
    return tensors | {"Length": d.x([d.n], "int64", 1, 5), "include_bos_eos_tag": d.flag()}


@sample("spectral_norm")
def _(d):
    return {"Weight": d.x([3, 4]), "U": d.x([3]), "V": d.x([4]), "power_iters": d.whole(1, 2)}


# Losses


def _chances(d):
    return d.x([d.n, 1], low=0.1, high=0.9)


@sample("softmax_with_cross_entropy")
def _(d):
    is_soft = d.flag()
    label = d.x([d.n, 4], low=0, high=1) if is_soft else d.index([d.n, 1], 4, "int64")
    given = {"soft_label": is_soft, "ignore_index": d.pick(-100, 1)}
    return {"Logits": d.x([d.n, 4]), "Label": label} | given


SAMPLES |= {
    "bce_loss": lambda d: {"X": _chances(d), "Label": _chances(d)},
    "huber_loss": lambda d: {"X": d.x([d.n, 1]), "Y": d.x([d.n, 1]), "delta": d.number(0.5, 2)},
    "kldiv_loss": lambda d: dict(
        X=d.x([d.n, 1]), Target=_chances(d), reduction=d.pick(*table.CHOICES["reduction"])
    ),
    "label_smooth": lambda d: {"X": d.x([d.n, 4]), "epsilon": d.number(0, 1)},
    "log_loss": lambda d: {"Predicted": _chances(d), "Labels": _chances(d), "epsilon": 1e-4},
    "sigmoid_cross_entropy_with_logits": lambda d: dict(
        X=d.x([d.n, 1]), Label=_chances(d), normalize=d.flag()
    ),
}

# Detection


def _candidates(d):
    given = {"score_threshold": d.pick(0.1, 0.6, 2.0), "background_label": d.whole(-1, 1)}
    given |= {"nms_top_k": d.pick(-1, 4), "keep_top_k": d.pick(-1, 5), "normalized": d.flag()}
    return {"BBoxes": d.boxes(d.n, 7), "Scores": d.x([d.n, 3, 7], low=0, high=1)} | given


@sample("multiclass_nms multiclass_nms3")
def _(d):
    return _candidates(d) | {"nms_threshold": d.number(0.1, 0.8), "nms_eta": d.pick(1.0, 0.8)}


@sample("matrix_nms")
def _(d):
    return _candidates(d) | {"post_threshold": d.number(0, 0.5), "use_gaussian": d.flag()}


@sample("box_coder")
def _(d):
    spread = d.pick({"PriorBoxVar": d.positive([5, 4])}, {"variance": [0.1, 0.1, 0.2, 0.2]}, {})
    kind = d.pick("encode_center_size", "decode_center_size")
    target = d.boxes(d.n) if kind.startswith("en") else d.x([d.n, 5, 4]) / 4
    given = {"code_type": kind, "box_normalized": d.flag()}
    return {"TargetBox": target, "PriorBox": d.boxes(5)} | spread | given


@sample("distribute_fpn_proposals")
def _(d):
    given = {"min_level": 2, "max_level": 4, "refer_level": 3, "refer_scale": 8, "outputs": 3}
    return {"FpnRois": d.boxes(9), "RoisNum": np.int32([4, 5]), "pixel_offset": d.flag()} | given


@sample("generate_proposals_v2")
def _(d):
    given = {"pre_nms_topN": 9, "post_nms_topN": 5, "nms_thresh": 0.5, "min_size": 0.1, "eta": 1.0}
    given |= {"Scores": d.x([d.n, 2, 3, 3]), "BboxDeltas": d.x([d.n, 8, 3, 3]) / 4}
    given |= {"Anchors": d.boxes(3, 3, 2), "Variances": d.positive([3, 3, 2, 4]) / 4}
    return given | {"ImShape": np.full([d.n, 2], 40, "float32"), "pixel_offset": d.flag()}


@sample("prior_box")
def _(d):
    given = {name: d.flag() for name in ("flip", "clip", "min_max_aspect_ratios_order")}
    given |= {"min_sizes": [2.0], "aspect_ratios": [1.0, 2.0], "variances": [0.1, 0.1, 0.2, 0.2]}
    given |= d.maybe(max_sizes=[5.0]) | d.maybe(step_w=3.0, step_h=2.0)
    return {"Input": d.x([1, 2, d.n, 3]), "Image": d.x([1, 3, 9, 9])} | given


@sample("roi_pool")
def _(d):
    given = {"pooled_height": 2, "pooled_width": 2, "spatial_scale": d.pick(0.25, 0.125)}
    return {"X": d.x([2, 8, 9, 9]), "ROIs": d.boxes(d.n + 1), "RoisNum": np.int32([1, d.n])} | given


@sample("yolo_box")
def _(d):
    is_aware = d.flag()
    given = {"anchors": [3, 4, 9, 7], "class_num": 2, "conf_thresh": d.pick(0.01, 0.4)}
    given |= {"clip_bbox": d.flag(), "scale_x_y": d.pick(1.0, 1.05), "iou_aware": is_aware}
    return {
        "X": d.x([d.n, 14 + 2 * is_aware, 3, 3]),
        "ImgSize": d.x([d.n, 2], "int32", 50, 99),
    } | given


SAMPLES |= {
    "nms": lambda d: {"Boxes": d.boxes(d.n + 6), "iou_threshold": d.number(0.1, 0.8)},
    "psroi_pool": lambda d: SAMPLES["roi_pool"](d) | {"output_channels": 2},
    "roi_align": lambda d: dict(
        SAMPLES["roi_pool"](d), sampling_ratio=d.pick(-1, 0, 2), aligned=d.flag()
    ),
}

# Quantization


@sample("fake_quantize_abs_max fake_quantize_dequantize_abs_max")
def _(d):
    return {"X": d.x([d.n, 4]), "bit_length": d.pick(4, 8), "round_type": d.whole(0, 1)}


@sample("fake_channel_wise_quantize_dequantize_abs_max")
def _(d):
    return SAMPLES["fake_quantize_abs_max"](d) | {"quant_axis": d.whole(0, 1)}


@sample("fake_quantize_moving_average_abs_max fake_quantize_dequantize_moving_average_abs_max")
def _(d):
    state = {name: d.positive([1]) for name in ("InScale", "InAccum", "InState")}
    return SAMPLES["fake_quantize_abs_max"](d) | state | {"is_test": d.flag()}


@sample("fake_channel_wise_quantize_abs_max")
def _(d):
    given = SAMPLES["fake_channel_wise_quantize_dequantize_abs_max"](d)
    return given | {"X": d.x([4, 4, d.n]), "OutScale": d.positive([4]), "is_test": d.flag()}


@sample("fake_quantize_range_abs_max")
def _(d):
    state = {"InScale": d.positive([1]), "Iter": np.int64([3]), "window_size": 10}
    return SAMPLES["fake_quantize_abs_max"](d) | state | {"is_test": d.flag()}


@sample("moving_average_abs_max_scale")
def _(d):
    state = {name: d.positive([1]) for name in ("InAccum", "InState")}
    return {"X": d.x([d.n, 4]), "is_test": d.flag()} | state


@sample("quantize_linear dequantize_linear")
def _(d):
    axis, qmax = d.whole(-1, 1), d.pick(7, 127, 127, 448)
    count = 1 if axis < 0 else 4
    tensors = {"X": d.x([4, 4, d.n]), "Scale": d.positive([count]), "ZeroPoint": d.x([count])}
    limits = {"qmin": d.pick(0, -qmax, -qmax - 1), "qmax": qmax, "bit_length": d.pick(4, 8)}
    modes = {"is_test": d.flag(), "only_observer": d.whole(0, 3) == 0, "round_type": d.whole(0, 1)}
    return tensors | limits | modes | {"quant_axis": axis}


@sample("fake_dequantize_max_abs")
def _(d):
    return {"X": d.x([d.n, 4]), "Scale": d.positive([1]), "max_range": 127.0}


@sample("fake_channel_wise_dequantize_max_abs")
def _(d):
    scales = [d.positive([4]), d.positive([1])][: d.whole(1, 2)]
    axes = {"quant_axis": d.whole(0, 1), "x_num_col_dims": d.whole(1, 2)}
    return {"X": d.x([4, 4, 4]), "Scales": scales, "quant_bits": [8, 4][: len(scales)]} | axes


# Rarer ops


@sample("allclose isclose")
def _(d):
    x = d.x(d.shape())
    bounds = {"rtol": d.pick("1e-5", "0.3"), "atol": d.pick("1e-8", "0.9")}
    return {"Input": x, "Other": x + d.x(x.shape, low=0, high=1), "equal_nan": d.flag()} | bounds


@sample("bitwise_left_shift bitwise_right_shift")
def _(d):
    x = d.x(d.shape(), ("int32", "int64"))
    return {"x": x, "y": d.index(x.shape, 5, x.dtype.name), "is_arithmetic": d.flag()}


@sample("tril_indices triu_indices")
def _(d):
    sides = dict(rows=3, cols=4, row=4, col=3)
    return sides | {"offset": d.whole(-1, 1), "dtype": d.pick(2, 3)}


@sample("unique_consecutive")
def _(d):
    options = {"return_inverse": True, "return_counts": True, "axis": d.pick([], [0])}
    return {"X": d.index([d.n + 4], 2), "dtype": d.pick(2, 3)} | options


@sample("crf_decoding")
def _(d):
    tensors = {"Emission": d.x([d.n, 4, 3]), "Transition": d.x([5, 3])}
    return tensors | {"Length": d.x([d.n], "int64", 1, 5)}


@sample("gru_unit")
def _(d):
    given = {"Input": d.x([d.n, 6]), "HiddenPrev": d.x([d.n, 2]), "Weight": d.x([2, 6])}
    return (
        given | d.maybe(Bias=d.x([1, 6])) | {"origin_mode": d.flag(), "activation": d.whole(1, 3)}
    )


@sample("unpool3d")
def _(d):
    given = {"ksize": [2] * 3, "strides": [2] * 3, "output_size": [2] * 3}
    return {"X": d.x([d.n, 2, 1, 1, 1]), "Indices": d.index([d.n, 2, 1, 1, 1], 8, "int32")} | given


@sample("nll_loss")
def _(d):
    given = {"ignore_index": Typed("LONG", l=-100), "reduction": d.pick("mean", "sum")}
    return {"X": d.x([d.n, 4]), "Label": d.index([d.n], 4, "int64")} | given


@sample("histogram")
def _(d):
    return {"X": d.x(d.shape()), "bins": Typed("LONG", l=d.whole(1, 5))}


@sample("stft")
def _(d):
    given = {"n_fft": 4, "hop_length": d.whole(1, 3), "normalized": d.flag(), "onesided": d.flag()}
    return {"X": d.x([d.n, 12]), "Window": d.x([4])} | given


pair("copysign swiglu", names="x y", broadcasts=False)
unary("gammaln", low=1, high=9, name="x")
unary("shape64", ANY, name="input")
SAMPLES |= {
    "accuracy": lambda d: dict(
        Out=d.x([d.n, 2]),
        Indices=d.index([d.n, 2], 3, "int64"),
        Label=d.index([d.n, 1], 3, "int64"),
    ),
    "add_position_encoding": lambda d: dict(X=d.x([d.n, 3, 4]), alpha=d.number(0, 2), beta=0.5),
    "cholesky_solve": lambda d: {"X": d.x([d.n, 3, 2]), "Y": _definite(d), "upper": d.flag()},
    "eigh": lambda d: {"X": _definite(d), "UPLO": d.pick("L", "U")},
    "eigvalsh": lambda d: {"X": _definite(d), "UPLO": d.pick("L", "U"), "is_test": d.flag()},
    "fill_any": lambda d: {"X": d.x(d.shape(), NUMBERS), "value": d.number()},
    "fill_diagonal": lambda d: dict(
        X=d.x([d.n + 3, 3]), value=2.0, offset=d.whole(0, 1), wrap=d.flag()
    ),
    "fill_diagonal_tensor": lambda d: {"X": d.x([3, 3, d.n]), "Y": d.x([d.n, 3])},
    "logspace": lambda d: dict(
        Start=d.x([1]), Stop=d.x([1]), Num=np.int32([4]), Base=d.positive([1]), dtype=5
    ),
    "masked_fill": lambda d: {"x": d.x([d.n, 3]), "mask": d.x([d.n, 3], "bool"), "value": d.x([])},
    "nanmedian": lambda d: dict(
        X=d.x([d.n, 4]), axis=[1], keepdim=d.flag(), mode=d.pick("avg", "min")
    ),
    "polygamma": lambda d: {"x": d.positive(), "n": d.whole(1, 2)},
    "qr": lambda d: {"X": d.x([d.n, 4, 3]), "mode": d.pick("reduced", "complete")},
    "renorm": lambda d: dict(
        X=d.x([d.n, 3, 2]), p=d.pick(1.0, 2.0), axis=d.whole(0, 2), max_norm=2.0
    ),
    "segment_pool": lambda d: dict(
        X=d.x([3, d.n]), SegmentIds=np.int32([0, 0, 1]), pooltype=d.pick(*table.CHOICES["pooltype"])
    ),
    "shard_index": lambda d: dict(
        X=d.index([d.n, 1], 8), index_num=8, nshards=2, shard_id=d.whole(0, 1)
    ),
    "slogdeterminant": lambda d: {"Input": _definite(d)},
    "svd": lambda d: {"X": d.x([d.n, 4, 3]), "full_matrices": d.flag()},
}
