"""Finds the outputs of an old program that have a LoD: offsets that divide rows into samples.

Compiled code carries no LoD. No supported op reads one, so it can be seen only on an output. The
LoD of `multiclass_nms` is restored there. A program in which any other may reach an output is
refused.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from sotjit.paddle_compat.tensors import lod_of, set_lod
from sotjit.saved.legacy.descs import BlockDesc, OpDesc, VarDesc
from sotjit.saved.program import Unsupported

_MAKERS = {"multiclass_nms": "Out", "distribute_fpn_proposals": "MultiFpnRois"}
_KEEPERS = "assign", "scale"
_DROPPERS = "matrix_nms", "multiclass_nms3", "psroi_pool", "roi_align", "roi_pool", "shape"


def reached(
    block: BlockDesc, start: Iterable[VarDesc], passes: Callable[[OpDesc], bool]
) -> set[VarDesc]:
    """The variables that are computed from `start`, only through ops for which `passes` is true."""
    found, count = set(start), 0
    ops = [op for op in block.walk() if passes(op)] if found else []
    while count < (count := len(found)):
        for op in ops:
            if not found.isdisjoint(op.reads):
                found.update(op.writes)
    return found


def origins(block: BlockDesc, outputs: Iterable[VarDesc]) -> dict[VarDesc, VarDesc]:
    """For each output with a LoD, the result of `multiclass_nms` that has the same one."""
    made = (x for op in block.walk() for x in op.outputs.get(_MAKERS.get(op.type, ""), ()))
    carriers = reached(block, made, lambda op: op.type not in _DROPPERS)
    return {output: _origin(block, output) for output in outputs if output in carriers}


def _origin(block: BlockDesc, output: VarDesc) -> VarDesc:
    variable, earlier = output, block.ops
    while len(variable.writers) == 1 and (op := variable.writers[0]) in earlier:
        if op.type == "multiclass_nms":
            return variable
        if op.type not in _KEEPERS:
            break
        variable, earlier = op.inputs["X"][0], earlier[: earlier.index(op)]
    raise Unsupported(f"its output {output.name!r} may have a LoD that is made inside the model")


def detections(found: Any, counts: Any, has_any: Any, nothing: Any) -> Any:
    """The old `multiclass_nms` op's result with its LoD, from the results of `multiclass_nms3`.

    Unless it `has_any` detection, the result is the placeholder `nothing`.
    """
    offsets = [0, *itertools.accumulate(counts.tolist())]
    if not has_any:
        found, offsets = nothing.clone(), [0, 1]
    set_lod(found, [offsets])
    return found


def with_lod_of(origin: Any, tensor: Any) -> Any:
    set_lod(tensor, lod_of(origin))
    return tensor
