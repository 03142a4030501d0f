"""Convolution, pooling, resizing and sampling."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from sotjit.graph.dtypes import FLOATS, INTEGERS
from sotjit.graph.ir import Meta
from sotjit.graph.ops.parameters import KnownTensor
from sotjit.graph.ops.registry import op
from sotjit.graph.ops.shape_env import ShapeEnv, require, shaped
from sotjit.graph.sizes import Size, apply, hint
from sotjit.paddle_compat import versions

DataFormat: TypeAlias = Literal["NCHW", "NHWC"]
VolumeFormat: TypeAlias = Literal["NCDHW", "NDHWC"]
Padding: TypeAlias = Literal["EXPLICIT", "SAME", "VALID"]


class Image(NamedTuple):
    """A batch of images, with its channel count and spatial sizes taken out of its data format."""

    meta: Meta
    channels: int
    sides: tuple[Size, ...]
    channels_last: bool

    @classmethod
    def of(cls, env: ShapeEnv, x: Meta, data_format: str) -> Image:
        require(len(x.shape) == len(data_format) >= 3)
        if data_format[1] == "C":
            return cls(x, env.specialise(x.shape[1]), x.shape[2:], False)
        return cls(x, env.specialise(x.shape[-1]), x.shape[1:-1], True)

    def resized(self, sides: Iterable[Size], channels: int | None = None) -> Meta:
        batch, count = self.meta.shape[0], self.channels if channels is None else channels
        shape = (batch, *sides, count) if self.channels_last else (batch, count, *sides)
        return shaped(self.meta, shape)


def _require_per_axis(rank: int, *options: Sequence[int]) -> None:
    require(all(len(each) == rank and min(each) > 0 for each in options))


def _spatial_rank(env: ShapeEnv) -> int:
    """The number of spatial axes that a sliding-window op takes, which its name tells."""
    return 3 if "3d" in env.op_name else 2


def _windowed(env: ShapeEnv, x: Meta, data_format: str) -> Image:
    """The operand of a sliding-window op. Only a transposed 3-d convolution takes "NCHW" too."""
    spatial = "DHW"[-_spatial_rank(env) :]
    env.expect(len(data_format) == len(x.shape) or "3d_transpose" in env.op_name)
    return Image.of(env, x, f"NC{spatial}" if data_format[1] == "C" else f"N{spatial}C")


def _total_padding(env: ShapeEnv, paddings: Sequence[Size], algorithm: Padding) -> list[int]:
    """The padding of each spatial axis, summed over both of its ends."""
    pads, rank = [env.specialise(pad) for pad in paddings], _spatial_rank(env)
    require(len(pads) in (rank, 2 * rank) and min(pads) >= 0)
    ends = (pads, pads) if len(pads) == rank else (pads[::2], pads[1::2])
    return (
        [before + after for before, after in zip(*ends)] if algorithm == "EXPLICIT" else [0] * rank
    )


def _window_count(
    env: ShapeEnv, padded: Size, window: int, stride: int, ceil: bool = False
) -> Size:
    """The number of window positions along one padded spatial axis."""
    if not env.holds("ge", padded, window):
        env.expect(False)
        padded = env.specialise(padded)  # Eager rounds a negative quotient the other way.
    return (padded - window + (stride - 1) * ceil) // stride + 1


def _kernel(env: ShapeEnv, x: Meta, weight: Meta) -> list[int]:
    require(len(weight.shape) == len(x.shape))
    env.expect_alike(x, weight)
    return list(map(env.specialise, weight.shape))


@op("conv2d", FLOATS)
def conv2d(
    env: ShapeEnv,
    x: Meta,
    weight: Meta,
    strides: list[int],
    paddings: list[Size],
    padding_algorithm: Padding,
    dilations: list[int],
    groups: int,
    data_format: DataFormat | VolumeFormat,
) -> Meta:
    image, pads = _windowed(env, x, data_format), _total_padding(env, paddings, padding_algorithm)
    count, depth, *kernel = _kernel(env, x, weight)
    _require_per_axis(len(pads), strides, dilations)
    require(groups > 0 and image.channels == depth * groups and count % groups == 0)
    if padding_algorithm == "SAME":
        return image.resized(
            ((n + stride - 1) // stride for n, stride in zip(image.sides, strides)), count
        )
    axes = zip(image.sides, pads, kernel, dilations, strides)
    return image.resized(
        [_window_count(env, n + p, d * (k - 1) + 1, s) for n, p, k, d, s in axes], count
    )


@op("conv3d depthwise_conv2d", FLOATS)
def conv_with_groups_first(
    env: ShapeEnv,
    x: Meta,
    weight: Meta,
    strides: list[int],
    paddings: list[Size],
    padding_algorithm: Padding,
    groups: int,
    dilations: list[int],
    data_format: DataFormat | VolumeFormat,
) -> Meta:
    return conv2d(
        env, x, weight, strides, paddings, padding_algorithm, dilations, groups, data_format
    )


@op("conv2d_transpose conv3d_transpose depthwise_conv2d_transpose", FLOATS)
def conv_transpose(
    env: ShapeEnv,
    x: Meta,
    weight: Meta,
    strides: list[int],
    paddings: list[Size],
    output_padding: list[int],
    output_size: list[int],
    padding_algorithm: Padding,
    groups: int,
    dilations: list[int],
    data_format: DataFormat | VolumeFormat,
) -> Meta:
    image, pads = _windowed(env, x, data_format), _total_padding(env, paddings, padding_algorithm)
    depth, count, *kernel = _kernel(env, x, weight)
    extra = output_padding or [0] * len(pads)
    _require_per_axis(len(pads), strides, dilations)
    require(padding_algorithm != "SAME" and len(extra) == len(pads))
    require(groups > 0 and image.channels == depth and depth % groups == 0)
    require(all(0 <= more < stride for more, stride in zip(extra, strides)))
    axes = zip(image.sides, strides, pads, dilations, kernel, extra)
    sides = [(n - 1) * stride - pad + d * (k - 1) + 1 + more for n, stride, pad, d, k, more in axes]
    if output_size:
        require(not output_padding and len(output_size) == len(sides))
        for wanted, least, stride in zip(output_size, sides, strides):
            require(env.holds("ge", wanted, least) and env.holds("lt", wanted, least + stride))
    return image.resized(output_size or sides, count * groups)


@op("pool2d pool3d", FLOATS, saves="inputs output")
def pool(
    env: ShapeEnv,
    x: Meta,
    kernel_size: list[int],
    strides: list[int],
    paddings: list[Size],
    ceil_mode: bool,
    exclusive: bool,
    data_format: DataFormat | VolumeFormat,
    pooling_type: Literal["max", "avg"],
    global_pooling: bool,
    adaptive: bool,
    padding_algorithm: Padding,
) -> Meta:
    image, pads = _windowed(env, x, data_format), _total_padding(env, paddings, padding_algorithm)
    _require_per_axis(len(pads), kernel_size, strides)
    if global_pooling or adaptive:
        require(global_pooling != adaptive)
        return image.resized([1] * len(pads) if global_pooling else kernel_size)
    if padding_algorithm == "SAME":
        require(not ceil_mode)
        return image.resized((n + stride - 1) // stride for n, stride in zip(image.sides, strides))
    axes = zip(image.sides, pads, kernel_size, strides)
    return image.resized([_pool_count(env, n + p, k, s, ceil_mode) for n, p, k, s in axes])


def _pool_count(env: ShapeEnv, padded: Size, window: int, stride: int, ceil: bool) -> Size:
    """Eager rounds toward zero, so it keeps a lone window that juts out by less than a stride."""
    if not env.holds("ge", padded, window) and env.holds("gt", padded, max(window - stride, 0)):
        return 1
    return _window_count(env, padded, window, stride, ceil)


@op("max_pool2d_with_index max_pool3d_with_index", FLOATS, fallible=True, static=False)
def max_pool_with_index(
    env: ShapeEnv,
    x: Meta,
    kernel_size: list[int],
    strides: list[int],
    paddings: list[int],
    global_pooling: bool,
    adaptive: bool,
    ceil_mode: bool,
) -> tuple[Meta, Meta]:
    require(len(paddings) == _spatial_rank(env))
    form: DataFormat | VolumeFormat = "NCHW" if len(paddings) == 2 else "NCDHW"
    window = kernel_size, strides, [*paddings], ceil_mode
    result = pool(env, x, *window, True, form, "max", global_pooling, adaptive, "EXPLICIT")  # type: ignore[arg-type]
    return result, result._replace(dtype="int32")


@op("lp_pool2d", FLOATS, fallible=True, saves="inputs output", static=False)
def lp_pool(
    env: ShapeEnv,
    x: Meta,
    kernel_size: list[int],
    strides: list[int],
    paddings: list[Size],
    ceil_mode: bool,
    exclusive: bool,
    data_format: DataFormat,
    pooling_type: Literal["lp"],
    global_pooling: Literal[False],
    adaptive: Literal[False],
    padding_algorithm: Padding,
    order: float,
) -> Meta:
    require(order != 0)
    window = kernel_size, strides, paddings, ceil_mode, exclusive
    return pool(env, x, *window, data_format, "avg", False, False, padding_algorithm)


@op("unpool unpool3d", FLOATS, saves="inputs output", gradient="x", fallible=True, static=False)
def unpool(
    env: ShapeEnv,
    x: Meta,
    indices: Meta,
    kernel_size: list[int],
    strides: list[int],
    paddings: list[int],
    output_size: list[Size],
    data_format: Literal["NCHW", "NCDHW"],
) -> Meta:
    require(len(output_size) == len(kernel_size) == _spatial_rank(env))
    require(all(env.holds("gt", side, 0) for side in output_size))
    env.same_shape(x.shape, indices.shape)
    env.expect_index(indices)
    return _windowed(env, x, data_format).resized(output_size)


@op("fold", FLOATS, saves="", static=False)
def fold(
    env: ShapeEnv,
    x: Meta,
    output_size: list[Size],
    kernel_size: list[int],
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
) -> Meta:
    """Shape rule of `fold` (col2im). Its kernel reads only the paddings at the top and left."""
    _require_per_axis(2, kernel_size, strides, dilations)
    require(len(x.shape) == 3 and len(output_size) == 2 and paddings[:2] == paddings[2:])
    require(all(env.holds("gt", side, 1) for side in output_size))
    channels = env.specialise(x.shape[1]) // (kernel_size[0] * kernel_size[1])
    result = shaped(x, (x.shape[0], channels, *output_size))
    env.same_shape(x.shape, unfold(env, result, kernel_size, strides, paddings, dilations).shape)
    return result


@op("unfold", FLOATS, saves="", static=False)
def unfold(
    env: ShapeEnv,
    x: Meta,
    kernel_size: list[int],
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
) -> Meta:
    """Shape rule of `unfold` (im2col). `paddings` is top, left, bottom and right."""
    image = Image.of(env, x, "NCHW")
    _require_per_axis(2, kernel_size, strides, dilations)
    require(len(paddings) == 4 and min(paddings) >= 0)
    axes = zip(image.sides, paddings, paddings[2:], kernel_size, dilations, strides)
    rows, columns = (_window_count(env, n + a + b, d * (k - 1) + 1, s) for n, a, b, k, d, s in axes)
    return shaped(x, (x.shape[0], image.channels * kernel_size[0] * kernel_size[1], rows * columns))


@op("pixel_shuffle", FLOATS, saves="")
def pixel_shuffle(env: ShapeEnv, x: Meta, factor: int, data_format: DataFormat) -> Meta:
    image = Image.of(env, x, data_format)
    require(factor > 0 and image.channels % factor**2 == 0)
    return image.resized([side * factor for side in image.sides], image.channels // factor**2)


@op("pixel_unshuffle", FLOATS, saves="")
def pixel_unshuffle(env: ShapeEnv, x: Meta, factor: int, data_format: DataFormat) -> Meta:
    image = Image.of(env, x, data_format)
    require(factor > 0 and all(env.holds("eq", side % factor, 0) for side in image.sides))
    return image.resized([side // factor for side in image.sides], image.channels * factor**2)


@op("channel_shuffle", FLOATS, saves="")
def channel_shuffle(env: ShapeEnv, x: Meta, groups: int, data_format: DataFormat) -> Meta:
    require(groups > 0 and Image.of(env, x, data_format).channels % groups == 0)
    return x


resizes = functools.partial(op, gradient="x", saves="")


@resizes("bicubic_interp bilinear_interp linear_interp nearest_interp trilinear_interp", FLOATS)
@resizes("interp_antialias", (), static=False)
def interpolate(
    env: ShapeEnv,
    x: Meta,
    out_size: KnownTensor | None,
    size_tensor: list[KnownTensor] | None,
    scale_tensor: KnownTensor | None,
    data_format: str,
    out_d: Size,
    out_h: Size,
    out_w: Size,
    scale: list[float],
    method: str,
    align_corners: bool,
    align_mode: Literal[0, 1],
) -> Meta:
    """Shape rule of the resizing ops.

    `data_format` only says where the channels are, so "NCHW" serves any rank.
    """
    require(data_format in ("NCHW", "NHWC", "NCDHW", "NDHWC"))
    env.expect(len(data_format) <= max(len(x.shape), 4))
    spatial = "DHW"[5 - len(x.shape) :]
    image = Image.of(env, x, f"NC{spatial}" if data_format[1] == "C" else f"N{spatial}C")
    ranks = {
        "linear": (1,),
        "nearest": (2, 3),
        "bilinear": (2,),
        "bicubic": (2,),
        "trilinear": (3,),
    }
    require(len(image.sides) in ranks.get(method, ()))
    sides: list = [out_d, out_h, out_w][-len(image.sides) :]
    if scale_tensor:
        require(scale_tensor.meta.dtype == "float32" and len(scale_tensor.meta.shape) <= 1)
        scale = [env.specialise(factor) for factor in scale_tensor.values]
        scale *= len(sides) if len(scale) == 1 else 1
    require(len(scale) in (0, len(sides)) and all(0 < factor < 2**16 for factor in scale))
    if size_tensor:
        require(not scale)  # The result would ignore it, and the gradient would not.
        env.expect(all(each.meta.shape in ((), (1,)) for each in size_tensor))
        env.expect(all(each.meta.dtype in INTEGERS for each in size_tensor))
        sides = [size for each in size_tensor for size in each.values]
    elif out_size:
        env.expect(out_size.meta.dtype == "int32" and len(out_size.meta.shape) == 1)
        sides = out_size.values
    elif scale:
        sides = [_scaled(env, side, factor) for side, factor in zip(image.sides, scale)]
    require(len(sides) == len(image.sides) and all(type(hint(side)) is int for side in sides))
    require(all(env.holds("gt", side, 0) for side in sides))
    return image.resized(sides)


def _scaled(env: ShapeEnv, side: Size, factor: float) -> Size:
    """A spatial size times a scale factor, rounded down as Paddle does.

    A factor that is a multiple of 1/64 needs no float rounding, so it uses integer arithmetic.
    """
    if factor * 64 % 1 and versions.SCALES_IN_FLOAT32:
        return int(np.float32(env.specialise(side)) * np.float32(factor))
    if factor * 64 % 1:
        return apply("int", side * factor)
    top, bottom = float(factor).as_integer_ratio()
    return side * top // bottom


@op("grid_sample", FLOATS, keywords="")
def grid_sample(
    env: ShapeEnv,
    x: Meta,
    grid: Meta,
    mode: Literal["bilinear", "nearest"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = True,
) -> Meta:
    require(len(x.shape) == len(grid.shape) and len(x.shape) in (4, 5))
    env.same(grid.shape[-1], len(x.shape) - 2)
    env.expect_alike(x, grid)
    return shaped(x, (env.same(x.shape[0], grid.shape[0]), x.shape[1], *grid.shape[1:-1]))
