"""The private attributes in which Layers keep their members.

Reading them directly calls no method, which a user's subclass may have overridden.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import paddle

MEMBER_DICTS = "_parameters", "_buffers", "_sub_layers"  # Their items read as attributes.
PARAMETERS = "_parameters"  # The dict in which a Layer has its own.
HOOK_DICTS = "_forward_pre_hooks", "_forward_post_hooks"


def members(layer: paddle.nn.Layer) -> dict[str, Any]:
    """A Layer's own parameters, buffers and sublayers, by name."""
    return {**layer._parameters, **layer._buffers, **layer._sub_layers}


def own_sublayers(layer: paddle.nn.Layer) -> Mapping[str, paddle.nn.Layer | None]:
    return vars(layer).get("_sub_layers", {})


def has_forward_hooks(layer: paddle.nn.Layer) -> bool:
    return bool(layer._forward_pre_hooks or layer._forward_post_hooks)
