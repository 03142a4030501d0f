"""Dropout's mask needs no data, so it can be drawn before the segment that applies it."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import paddle

from sotjit.backends.native.partition import is_plain
from sotjit.backends.native.runtime import masks
from sotjit.graph.ir import Meta, Node, Var
from sotjit.graph.records import Op


def _apply_mask(x: Any, mask: Any, rate: float) -> Any:
    return paddle.where(mask, x / (1 - rate or 1), paddle.zeros_like(x))


def separate_draw(node: Node) -> list[Node]:
    params, out = node.params, next(iter(node.outputs), None)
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
            target=masks.draw,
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
