"""What can be told of an op that has no schema, from its name and from Paddle's own tables."""

from __future__ import annotations

from sotjit.graph.ops.registry import OPS
from sotjit.paddle_compat.ops import PARAMETER_KINDS, RESULT_NAMES, has_eager_op

# Ops that communicate, keep state, or make something other than a dense tensor of a known size.
_NEVER_CAPTURED = frozenset(
    """accuracy_check all_gather all_reduce all_to_all as_strided assign_out auc barrier broadcast
    check_numerics coalesce_tensor collect_fpn_proposals copy_to create_array data decode_jpeg
    disable_check_model_nan_inf enable_check_model_nan_inf memcpy memcpy_d2h memcpy_h2d
    merge_selected_rows mp_allreduce_sum print read_file recv_v2 reduce reduce_scatter reindex_graph
    pyramid_hash reshard run_program send_v2 set share_var sync_batch_norm tdm_sampler
    weighted_sample_neighbors""".split()
)
_NEVER_PREFIXES = tuple(
    """c_ sparse_ strings_ get_ graph_ global_ partial_ dtensor_ dist_ distributed_ sync_ fake_
    sequence_conv sequence_expand sequence_pool sequence_softmax beam_ moe_ array_ fused_
    flash""".split()
)
_DATA_KEYWORDS = frozenset("x y input other index indices label value values weight mask".split())


def is_capturable(name: str) -> bool:
    """Whether the op of this name may become a node.

    An in-place op needs a schema or a pure counterpart. Otherwise it might write more than its
    first argument.
    """
    pure = name.removesuffix("_")
    if name in OPS:
        return True
    if pure in _NEVER_CAPTURED or name.startswith(_NEVER_PREFIXES):
        return False
    if pure == name:
        return True
    has_pure_twin = pure in OPS or has_eager_op(pure)
    return has_pure_twin and len(RESULT_NAMES.get(name, "1")) == 1


def takes_tensors(name: str, position: int | str) -> bool:
    """Whether an op's argument at this position or keyword is tensor data.

    If not, an integer tensor there stands for sizes or axes.
    """
    if isinstance(position, str):
        return position in _DATA_KEYWORDS
    slots = PARAMETER_KINDS.get(name)
    return position == 0 if slots is None else any(slots[position : position + 1])
