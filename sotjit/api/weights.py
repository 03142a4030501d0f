"""Frees the memory of weights that are no longer read."""

from __future__ import annotations

import os
from pathlib import Path

import paddle

from sotjit import config
from sotjit.backends.native.runtime import weight_offload
from sotjit.prims.passes import weight_packing
from sotjit.saved.model import Model


def drop_originals(
    model: paddle.nn.Layer | Model, folder: str | os.PathLike[str] | None = None
) -> int:
    """Move the matrices that have a frozen copy from memory to a temporary file.

    They keep their values, so eager calls and `state_dict()` still work, by reading that file.

    Args:
        model: A Layer that has run with `freeze=True`, or a model from `load` that has run.
        folder: Where the file goes, which should be on a disk. By default, the cache's folder.

    Returns:
        The bytes that were moved. That is 0 for a large model in float32, which has no copy.
    """
    if not isinstance(model, paddle.nn.Layer | Model):
        raise TypeError(f"drop_originals needs a Layer or a Model, not {type(model).__name__}")
    parameters = model.weights() if isinstance(model, Model) else model.parameters()
    if not (weights := weight_offload.packed_among(parameters)):
        sizes = (int(x.size) * x.element_size() for x in parameters if x.ndim == 2)
        if sum(sizes) > weight_packing.MOST_COPIED_BYTES:
            return 0
        raise ValueError(
            "no matrix of this model has a frozen copy; "
            "call it once first, with freeze=True and without gradients"
        )
    return weight_offload.move_to_file(
        weights, config.cache_dir() if folder is None else Path(folder)
    )
