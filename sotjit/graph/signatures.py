"""Canonical names and parameters for the many ways to call one Paddle op.

`x + y`, `y.__radd__(x)` and `_C_ops.add(x, y)` are all `add` with parameters x and y. Either
operand of an operator may be a Python number. Rules for shapes, lowering and sharding take these
parameters as keywords.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

UNARY = """abs acos acosh asin asinh assign atan atanh bitwise_not ceil clone contiguous cos cosh
    detach erf exp expm1 floor hardswish isfinite isinf isnan log log10 log1p log2 logical_not
    logsigmoid reciprocal relu relu6 rsqrt sigmoid sign silu sin sinh softsign sqrt square swish tan
    tanh tanh_shrink trunc""".split()
BINARY = """add atan2 bitwise_and bitwise_or bitwise_xor divide elementwise_pow equal floor_divide
    fmax fmin greater_equal greater_than less_equal less_than logical_and logical_or logical_xor
    maximum minimum multiply not_equal remainder subtract""".split()
REDUCTIONS = "all amax amin any max mean min".split()

_CONV = "x, weight, strides, paddings, padding_algorithm"
_CONV_TRANSPOSE = (
    "x, weight, strides, paddings, output_padding, output_size, padding_algorithm, groups,"
    " dilations, data_format"
)
_INTERP = (
    "x, out_size, size_tensor, scale_tensor, data_format, out_d, out_h, out_w, scale, method,"
    " align_corners, align_mode"
)
_SIGNATURES = {
    **dict.fromkeys(UNARY, "x"),
    **dict.fromkeys(BINARY, "x, y"),
    **dict.fromkeys(REDUCTIONS, "x, axis=None, keepdim=False"),
    "add_n": "xs",
    "arange": "start, end, step, dtype, place",
    "argmax": "x, axis=None, keepdim=False, flatten=False, dtype='int64'",
    "argmin": "x, axis=None, keepdim=False, flatten=False, dtype='int64'",
    "argsort": "x, axis, descending, stable",
    "batch_norm": "x, mean, variance, scale, bias, is_test, momentum, epsilon, data_format,"
    " use_global_stats, trainable_statistics",
    "bicubic_interp": _INTERP,
    "bilinear_interp": _INTERP,
    "bce_loss": "x, label",
    "bmm": "x, y",
    "cast": "x, dtype",
    "celu": "x, alpha",
    "clip": "x, min, max",
    "concat": "xs, axis",
    "conv2d": f"{_CONV}, dilations, groups, data_format",
    "conv2d_transpose": _CONV_TRANSPOSE,
    "cross_entropy_with_softmax": "x, label, soft_label, use_softmax, numeric_stable_mode,"
    " ignore_index, axis",
    "cumprod": "x, axis, exclusive, reverse",
    "cumsum": "x, axis, flatten, exclusive, reverse",
    "depthwise_conv2d": f"{_CONV}, groups, dilations, data_format",
    "depthwise_conv2d_transpose": _CONV_TRANSPOSE,
    "dropout": "x, seed_tensor, rate, is_test, mode, seed, fix_seed",
    "einsum": "xs, equation",
    "elu": "x, alpha",
    "empty": "shape, dtype, place",
    "embedding": "x, weight, padding_idx, sparse",
    "expand": "x, shape",
    "expand_as": "x, y",
    "flatten": "x, start_axis, stop_axis",
    "flip": "x, axis",
    "full": "shape, value, dtype, place",
    "full_like": "x, value, dtype, place",
    "gather": "x, index, axis",
    "gather_nd": "x, index",
    "gaussian": "shape, mean, std, seed, dtype, place",
    "gelu": "x, approximate=False",
    "getitem": "x, index",
    "group_norm": "x, scale, bias, epsilon, groups, data_format",
    "hardshrink": "x, threshold",
    "hardsigmoid": "x, slope, offset",
    "hardtanh": "x, min, max",
    "huber_loss": "x, label, delta",
    "identity_loss": "x, reduction",
    "index_sample": "x, index",
    "index_select": "x, index, axis",
    "instance_norm": "x, scale, bias, epsilon",
    "label_smooth": "x, prior, epsilon",
    "layer_norm": "x, scale, bias, epsilon, begin_norm_axis",
    "leaky_relu": "x, slope",
    "lerp": "x, y, weight",
    "linear": "x, weight, bias",
    "log_softmax": "x, axis",
    "logsumexp": "x, axis=None, keepdim=False",
    "masked_fill": "x, mask, value",
    "matmul": "x, y, transpose_x=False, transpose_y=False",
    "mean_all": "x",
    "meshgrid": "xs",
    "mish": "x, threshold",
    "nearest_interp": _INTERP,
    "numel": "x",
    "one_hot": "x, num_classes",
    "ones": "shape, dtype, place",
    "p_norm": "x, order, axis, epsilon, keepdim, as_vector",
    "pad": "x, paddings, value",
    "pad3d": "x, paddings, mode, value, data_format",
    "pixel_shuffle": "x, factor, data_format",
    "pool2d": "x, kernel_size, strides, paddings, ceil_mode, exclusive, data_format, pooling_type,"
    " global_pooling, adaptive, padding_algorithm",
    "pow": "x, y",
    "prelu": "x, alpha, data_format, mode",
    "prod": "x, axis, keepdim, reduce_all",
    "put_along_axis": "x, index, value, axis, reduce, include_self",
    "randint": "low, high, shape, dtype, place",
    "repeat_interleave": "x, repeats, axis, output_size",
    "reshape": "x, shape",
    "rnn": "x, state, weights, lengths, dropout_state, p, bidirectional, input_size, hidden_size,"
    " layers, mode, seed, is_test",
    "roll": "x, shifts, axis=None",
    "round": "x, decimals=0",
    "scale": "x, scale, bias, bias_after_scale",
    "selu": "x, factor, alpha",
    "sequence_mask": "x, maxlen, dtype",
    "set_stop_gradient": "x, value",
    "setitem": "x, index, value",
    "shape64": "x",
    "sigmoid_cross_entropy_with_logits": "x, label, weight, normalize, ignore_index",
    "slice": "x, axes, starts, ends, infer_flags, decrease_axis",
    "softmax": "x, axis",
    "softplus": "x, beta=1, threshold=20",
    "softshrink": "x, threshold",
    "split": "x, sections, axis",
    "split_with_num": "x, num, axis",
    "squeeze": "x, axis",
    "stack": "xs, axis",
    "sum": "x, axis=None, dtype=None, keepdim=False",
    "swiglu": "x, y",
    "take_along_axis": "x, index, axis",
    "tile": "x, repeats",
    "to_tensor": "data, dtype=None, place=None, stop_gradient=True",
    "topk": "x, k, axis, largest, sorted",
    "transpose": "x, perm",
    "tril": "x, diagonal=0",
    "triu": "x, diagonal=0",
    "unbind": "x, axis",
    "uniform": "shape, dtype, min, max, seed, place",
    "unsqueeze": "x, axis",
    "unstack": "x, axis, num",
    "view_shape": "x, shape",
    "where": "condition, x, y",
    "zeros": "shape, dtype, place",
}

_OPERATORS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "elementwise_pow",
    "matmul": "matmul",
}
_REFLECTED = {f"__r{method}__": name for method, name in _OPERATORS.items()}
_NAMES = {
    **{f"__{method}__": name for method, name in _OPERATORS.items()},
    **_REFLECTED,
    "__eq__": "equal",
    "__ne__": "not_equal",
    "__lt__": "less_than",
    "__le__": "less_equal",
    "__gt__": "greater_than",
    "__ge__": "greater_equal",
    "_getitem_dygraph": "getitem",
    "_setitem_dygraph": "setitem",
}
_KEYWORD_ALIASES = {"input": "x", "other": "y", "dim": "axis", "keepdims": "keepdim"}
_REQUIRED = object()


def _parse(signature: str) -> dict[str, Any]:
    fields = (word.strip().partition("=") for word in signature.split(","))
    return {name: ast.literal_eval(text) if text else _REQUIRED for name, _, text in fields}


PARAMETERS = {name: _parse(signature) for name, signature in _SIGNATURES.items()}


def canonical(
    target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[str, dict[str, Any] | None]:
    """The name and parameters of a call. An in-place `add_` has the parameters of `add`."""
    name = _NAMES.get(target.__name__, target.__name__)
    defaults = PARAMETERS.get(name.removesuffix("_"))
    if defaults and len(args) == len(defaults) + 1 and isinstance(args[-1], str | None):
        args = args[:-1]  # Some ops take a name last, which eager mode ignores.
    if defaults and len(args) == len(defaults) + 1 and args[-1] is None:
        args = args[:-1]  # The `name` that most functions end with.
    if defaults is None or len(args) > len(defaults):
        return name, None
    given = dict(zip(defaults, args[::-1] if target.__name__ in _REFLECTED else args))
    for keyword, value in kwargs.items():
        if keyword != "name" and not (keyword == "out" and value is None):
            given[_KEYWORD_ALIASES.get(keyword, keyword)] = value
    params = defaults | given
    if len(params) != len(defaults) or any(value is _REQUIRED for value in params.values()):
        return name, None
    return name, params
