"""Dropout's mask needs no data, so Paddle can draw it before the segment that applies it."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import paddle
from paddle import _C_ops

from sotjit.backends.native.partition import is_plain
from sotjit.graph.ir import Meta, Node, Var
from sotjit.graph.records import Op


def _draw_mask(shape: list[int], rate: float, mode: str, seed: int, fix_seed: bool) -> Any:
    ones = _C_ops.full(shape, 1.0, paddle.float32, paddle.CPUPlace())
    kept: Any = _C_ops.dropout(ones, None, rate, False, mode, seed, fix_seed)
    return kept.astype("bool")


def _apply_mask(x: Any, mask: Any, rate: float) -> Any:
    return paddle.where(mask, x / (1 - rate or 1), paddle.zeros_like(x))


def separate_draw(node: Node) -> list[Node]:
    params, (out, *_) = node.params, node.outputs
    if (
        node.name != "dropout"
        or not (node.random and params and out and is_plain(out))
        or node.fallible
    ):
        return [node]
    mask = Var(f"{out.name}_mask", Meta(out.meta.shape, "bool"))
    options = [params[name] for name in ("rate", "mode", "seed", "fix_seed")]
    upscales = params["mode"] == "upscale_in_train"
    use = {"x": params["x"], "mask": mask, "rate": params["rate"] if upscales else 0.0}
    part = functools.partial(dataclasses.replace, node, kwargs={})
    return [
        part(
            name="draw_mask",
            target=_draw_mask,
            args=(list(mask.meta.shape), *options),
            outputs=(mask,),
        ),
        part(
            name="apply_mask",
            target=_apply_mask,
            args=(*use.values(),),
            params=use,
            random=False,
            op=Op(keeps=""),
        ),
    ]
