"""Splits dropout into an eager draw of its mask and a pure op that applies it.

The mask depends on no data, so it is drawn before the segment, and dropout does not split it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import paddle

from sotjit.backends.native.partition.plain import is_plain
from sotjit.backends.native.runtime import mask_drawing
from sotjit.graph.ir import Meta, Node, Var
from sotjit.graph.schema import OpSchema, Params


def _apply_mask(x: Any, mask: Any, rate: float) -> Any:
    return paddle.where(mask, x / (1 - rate or 1), paddle.zeros_like(x))


def _rnn_with_mask(rnn: Callable[..., Any], *, mask: Any, **o: Any) -> Any:
    """Run a stacked RNN one layer at a time with a given dropout mask, which its op cannot take."""
    x, layers, count, lasts = o["x"], o["layers"], 1 + o["bidirectional"], []
    for layer in range(layers):
        if layer:
            x = x * mask.astype(x.dtype) / (1 - o["p"] or 1)
        starts = (2 * count * k for k in (layer, layers + layer))
        weights = [weight for k in starts for weight in o["weights"][k : k + 2 * count]]
        state = [part[layer * count : (layer + 1) * count] for part in o["state"]]
        shape = o["bidirectional"], x.shape[-1], o["hidden_size"], 1, o["mode"]
        x, unused, last = rnn(
            x, state, weights, o["lengths"], o["dropout_state"], 0.0, *shape, 0, False
        )
        lasts.append(last)
    return x, unused, [paddle.concat(parts) for parts in zip(*lasts)]


def _of_dropout(node: Node, params: Params, mask: Var) -> list[Node]:
    if node.fallible:
        return [node]
    upscales = params["mode"] == "upscale_in_train"
    use = {"x": params["x"], "mask": mask, "rate": params["rate"] if upscales else 0.0}
    return [
        _draw(node, mask, *(params[name] for name in ("rate", "mode", "seed", "fix_seed"))),
        dataclasses.replace(
            node,
            name="apply_mask",
            target=_apply_mask,
            args=(*use.values(),),
            kwargs={},
            params=use,
            random=False,
            op=OpSchema(saves=""),
        ),
    ]


def _of_rnn(node: Node, params: Params, mask: Var) -> list[Node]:
    """Split an RNN with dropout. Paddle draws one mask, and applies it between all layers."""
    if not 0 < params["p"] <= 1 or len({x.meta.stop_gradient for x in params["weights"]}) > 1:
        return [node]
    use = {**params, "mask": mask}
    return [
        _draw(node, mask, params["p"], "upscale_in_train", params["seed"], params["seed"] != 0),
        dataclasses.replace(
            node,
            name="rnn_with_mask",
            target=functools.partial(_rnn_with_mask, node.target),
            args=(),
            kwargs=use,
            params=use,
            random=False,
        ),
    ]


def _draw(node: Node, mask: Var, *options: object) -> Node:
    args = (list(mask.meta.shape), *options)
    return dataclasses.replace(
        node, name="draw_mask", target=mask_drawing.draw, args=args, kwargs={}, outputs=(mask,)
    )


_SEPARATE = {"dropout": _of_dropout, "rnn": _of_rnn}


def separate_draw(node: Node) -> list[Node]:
    """Return the draw and the pure op for a node with dropout, or else just the node."""
    separate, out = _SEPARATE.get(node.name), next(iter(node.outputs), None)
    if not (
        separate and node.random and node.rule_applies and node.params and out and is_plain(out)
    ):
        return [node]
    return separate(node, node.params, Var(f"{out.name}_mask", Meta(out.meta.shape, "bool")))
