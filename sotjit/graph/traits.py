"""What Paddle's ops do besides computing a result: write, draw, alias, fail, or size by data."""

from __future__ import annotations

from typing import Any

from paddle.base import core

from sotjit.graph.ir import Node, Var, leaves
from sotjit.graph.signatures import PARAMETERS
from sotjit.graph.sizes import hint


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


RANDOM = _names(
    """bernoulli binomial class_center_sample dirichlet dropout exponential fractional_max_pool2d
    fractional_max_pool3d gaussian gaussian_inplace gumbel_softmax multinomial poisson randint
    random randperm rnn rrelu shuffle_batch standard_gamma top_p_sampling truncated_gaussian_random
    uniform uniform_inplace uniform_random_batch_size_like"""
)
VIEWS = _names(
    """as_complex as_real contiguous detach diagonal flatten getitem imag
    _tensor_use_gpudnn index_select_strided real reshape share_data slice split split_with_num
    squeeze strided_slice tensor_unfold transpose unbind unsqueeze view_dtype view_shape
    view_slice"""
)
# The sizes of their results depend on the data of an input.
_SIZED_BY_DATA = _names(
    """bincount ctc_align distribute_fpn_proposals generate_proposals lstsq masked_select matrix_nms
    multiclass_nms3 nms nonzero repeat_interleave_with_tensor_index restrict_nonzero segment_pool
    unique unique_consecutive viterbi_decode class_center_sample int_bincount"""
)
# Their inputs at these positions give sizes, although Paddle declares them as tensors.
SIZING_INPUTS = {
    **dict.fromkeys(("arange", "range_v2"), (0, 1, 2)),
    **dict.fromkeys(("linspace", "logspace"), (2,)),
    **{
        f"{kind}_interp": (1, 2, 3)
        for kind in ("linear", "bilinear", "trilinear", "bicubic", "nearest")
    },
    "interp_antialias": (1, 2, 3),
}
# They communicate, keep state, or make something other than a dense tensor of a known size.
_NEVER_CAPTURED = _names(
    """accuracy_check all_gather all_reduce all_to_all as_strided assign_out auc barrier broadcast
    check_numerics coalesce_tensor collect_fpn_proposals copy_to create_array data decode_jpeg
    disable_check_model_nan_inf enable_check_model_nan_inf memcpy memcpy_d2h memcpy_h2d
    merge_selected_rows mp_allreduce_sum print read_file recv_v2 reduce reduce_scatter reindex_graph
    reshard run_program send_v2 set share_var spectral_norm sync_batch_norm
    weighted_sample_neighbors"""
)
_NEVER_PREFIXES = tuple(
    """c_ sparse_ strings_ get_ graph_ global_ partial_ dtensor_ dist_ distributed_ sync_ fake_
    sequence_conv sequence_expand sequence_pool sequence_softmax beam_ moe_ array_ fused_
    flash""".split()
)
# An in-place op of another name may write more than its first argument, as optimizers do.
_WRITES_FIRST = _names("setitem set_stop_gradient")
_CHECKS_DATA = _names(
    """bce_loss cross_entropy_with_softmax embedding gather gather_nd index_sample index_select
    one_hot put_along_axis take_along_axis"""
)
_DATA_PARAMETERS = _names(
    """x xs y input other index indices label value min max scale bias weight mask condition start
    end step lengths dropout_state out_size size_tensor seed_tensor"""
)
# Ops with no canonical form that accept any data.
_HARMLESS = _names("empty_like eye fill isclose max_pool2d_with_index ones_like unfold zeros_like")
# Ops with no canonical form whose one result has the shape of their first input.
LIKE_FIRST_INPUT = _names(
    """bernoulli digamma empty_like erfinv exponential fill gaussian_inplace index_add index_put
    lgamma logcumsumexp logit ones_like scatter scatter_nd_add thresholded_relu uniform_inplace
    zeros_like _copy_to"""
)
_SLOTS = core.eager.ops.get_core_ops_args_type_info()
_RESULTS = core.eager.ops.get_core_ops_returns_info()


def is_capturable(name: str) -> bool:
    if name.removesuffix("_") in _NEVER_CAPTURED or name.startswith(_NEVER_PREFIXES):
        return False
    if not name.endswith("_"):
        return True
    has_pure_twin = hasattr(core.eager.ops, name[:-1]) or name in ("exponential_", "assign_value_")
    return has_pure_twin and len(_RESULTS.get(name, "1")) == 1


def is_attribute(name: str, position: int | str) -> bool:
    """Whether an integer tensor at this position or keyword may stand for sizes or axes."""
    parameters = list(PARAMETERS.get(name.removesuffix("_"), ()))
    if isinstance(position, str) or position < len(parameters):
        keyword = position if isinstance(position, str) else parameters[position]
        return keyword not in _DATA_PARAMETERS
    slots = _SLOTS.get(name)
    return position > 0 if slots is None else not any(slots[position : position + 1])


def written(name: str, args: tuple[Any, ...], params: dict[str, Any] | None) -> list[Any]:
    """The arguments that the call changes in place."""
    if name.endswith("_") or name in _WRITES_FIRST:
        return [args[0]]
    if name == "batch_norm" and not (params and (params["is_test"] or params["use_global_stats"])):
        return list(args[1:3])
    return []


def is_sized_by_data(node: Node) -> bool:
    """Whether the sizes of the node's results are unknown until it runs."""
    if node.name == "getitem" and any(var.meta.dtype == "bool" for var in node.inputs[1:]):
        return True
    if node.name == "sequence_mask" and not (node.params and hint(node.params["maxlen"]) > 0):
        return True
    return node.name in _SIZED_BY_DATA or any(None in var.meta.shape for var in node.inputs)


def is_random(name: str, params: dict[str, Any] | None) -> bool:
    if name == "rnn" and params and params["p"] == 0:
        return False
    return name.removesuffix("_") in RANDOM and not (params and params.get("is_test"))


def is_fallible(name: str, params: dict[str, Any] | None, inputs: list[Var]) -> bool:
    """Whether the op may raise for some data, given that it did not for the same shapes."""
    name = name.removesuffix("_")
    if params is None or name in _CHECKS_DATA:
        return name not in _HARMLESS
    if name in ("getitem", "setitem"):
        return any(isinstance(leaf, Var) for leaf in leaves(params["index"]))
    if name in ("divide", "floor_divide", "remainder", "elementwise_pow"):
        return not inputs[-1].meta.dtype.startswith(("float", "bfloat")) and (
            not isinstance(params["y"], int | float) or params["y"] <= 0
        )
    if name == "view_shape":  # It depends on the strides.
        return True
    if name == "rnn":
        return params["lengths"] is not None
    if name == "clip":  # It checks that its bounds are in order.
        return not all(isinstance(params[bound], int | float | None) for bound in ("min", "max"))
    return False
