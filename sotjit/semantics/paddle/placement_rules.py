"""Traces Paddle's static-mode `ipu_shard_guard` and `fp16_guard` as sotjit's own markers."""

from __future__ import annotations

import paddle

from sotjit.directives import placement
from sotjit.paddle_compat import traced
from sotjit.semantics.tracer import polyfill

polyfill(paddle.static.ipu_shard_guard)(placement.shard_guard)
polyfill(traced.fp16_guard)(placement.fp16_guard)
# Making a class would break the graph, and a marker made in traced code is there to be called.
polyfill(placement.lookalike)(placement.marked)
