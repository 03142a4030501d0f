"""Every op that Paddle's API reaches on a CPU has a schema, and docs/ops.md lists them all."""

from ops import inventory, page

from sotjit.graph.ops import OPS
from sotjit.graph.ops.no_schema import is_capturable

# A kernel may have another name than its op, so one that is not found proves nothing by itself.
NOT_ON_CPU = set(
    """ap_facade ap_trivial_fusion_begin ap_trivial_fusion_end apply_per_channel_scale batched_gemm
    blha_get_max_len block_multihead_attention_xpu build_src_rank_and_local_expert_id cal_aux_loss
    calc_reduced_attn_scores cross_entropy_with_softmax_bwd_w_downcast depthwise_conv2d_bias
    depthwise_conv3d_bias embedding_grad_add_to expand_modality_expert_id fast_ln fast_rms_norm
    fp8_fp8_half_gemm_fused fp8_quant_blockwise llm_int8_linear max_with_index
    memory_efficient_attention min_with_index variable_length_memory_efficient_attention
    weight_dequantize weight_only_linear""".split()
)
ONLY_RAISING = {"margin_cross_entropy"}  # Its kernel for CPUs says that there is none.


def test_every_op_that_can_be_captured_on_a_cpu_has_a_schema():
    called = inventory.called_ops()
    assert {"matmul", "cholesky", "adam_", "roi_align"} <= called and len(called) > 400
    unknown = {name.removesuffix("_") for name in called - OPS.keys() if is_capturable(name)}
    assert unknown - OPS.keys() - NOT_ON_CPU - ONLY_RAISING == set()
    assert (NOT_ON_CPU - OPS.keys()).isdisjoint(inventory.cpu_kernels())


def test_the_page_is_current():
    assert page.PATH.read_text() == page.updated(), "Run `python -m ops.page` in tests/."
