"""The list of passes between lowering and scheduling."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TypeAlias

from sotjit import config
from sotjit.backends.native.half_storage import store_in_half
from sotjit.prims import printer, verifier
from sotjit.prims.computation import Computation
from sotjit.prims.passes.attention import fuse_attention, group_query_heads
from sotjit.prims.passes.cached_attention import fuse_cache_growth
from sotjit.prims.passes.conv_folding import fold_into_convolutions
from sotjit.prims.passes.differentiation import add_gradients
from sotjit.prims.passes.dynamic_quantization import quantize_products
from sotjit.prims.passes.freezing import hoist_constants
from sotjit.prims.passes.quantized_exports import multiply_whole_numbers
from sotjit.prims.passes.requantization import merge_requantization
from sotjit.prims.passes.simplify import simplify
from sotjit.prims.passes.timestep_batching import batch_time_steps
from sotjit.prims.passes.transform_pruning import prune_transforms
from sotjit.prims.passes.upsampling import fuse_upsampling
from sotjit.prims.passes.weight_packing import fuse_weight_casts, pack_weights

Pass: TypeAlias = Callable[[Computation], Computation]

# A pass that has nothing to do under the computation's options gives back the same object.
PASSES: tuple[Pass, ...] = (
    fuse_attention,  # Before the gradients, as the fused primitive's needs far less memory.
    add_gradients,
    simplify,  # This drops the markers, so what follows does not change any gradient rule.
    prune_transforms,
    group_query_heads,
    batch_time_steps,
    store_in_half,
    multiply_whole_numbers,  # Before folding, which would put the scales into the weights.
    merge_requantization,
    fold_into_convolutions,
    fuse_upsampling,
    quantize_products,
    fuse_weight_casts,
    pack_weights,
    fuse_cache_growth,
    hoist_constants,
)


def run(computation: Computation) -> Computation:
    _inspect(computation, "lowering")
    for each in PASSES:
        before, computation = computation, each(computation)
        if computation is not before:
            _inspect(computation, each.__name__)
    if (log := config.logger("prims")).isEnabledFor(logging.INFO):
        log.info("%s", printer.render(computation))
    return computation


def is_logged() -> bool:
    return any(config.logger(topic).isEnabledFor(logging.INFO) for topic in ("prims", "passes"))


def _inspect(computation: Computation, after: str) -> None:
    if (log := config.logger("passes")).isEnabledFor(logging.INFO):
        log.info("after %s: %s", after, printer.render(computation))
    if verifier.is_enabled():
        verifier.verify(computation, after)
