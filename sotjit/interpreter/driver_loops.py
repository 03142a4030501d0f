"""Decides when a model is compiled apart from the inference loop that calls it.

    while len(tokens) < limit:                        the loop is outside any Layer
        logits, cache = model(tokens[-1], cache)      the graph breaks at this call
        tokens.append(sample(logits))

The model is then translated once, with symbolic sizes. Inlining it would compile it again for each
branch of a loop that has breaks, and for each turn of an unrolled loop in which sizes change.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from sotjit.directives import graph_breaks, markers
from sotjit.graph.ir import Node
from sotjit.guards.dynamic_shapes import Retrace, ShapeProfile
from sotjit.interpreter.frame import Frame

_SHORTEST_TURN = 100  # Nodes. A break in each turn would slow down a shorter one.


def is_in_driver_loop(frames: Sequence[Frame]) -> bool:
    """Whether the innermost frame can break, is in a loop, and is outside any Layer."""
    frame = frames[-1]
    if frame.break_frame is not frame or any(markers.is_layer_call(x.listing.code) for x in frames):
        return False
    later = frame.instructions[frame.index :]
    return any(each.target is not None and each.target <= frame.index for each in later)


class DriverLoops:
    """Watches one trace's calls of Layers from driver loops, for sizes that change in each turn."""

    def __init__(self, nodes: Sequence[Node], profile: ShapeProfile) -> None:
        self.nodes, self.profile = nodes, profile
        self.starts: dict[Hashable, list[int]] = {}  # The node at which each call began.

    def is_known_to_grow(self, frame: Frame) -> bool:
        """Whether this call is in a later turn of a loop that has made `note_call` restart."""
        return frame.loop is not None and _site(frame) in self.profile

    def note_call(self, frame: Frame, layer: object) -> None:
        """Restart the trace if the graph is large, and the last turns differ only in their sizes.

        The first turn does not count, as it often has a prompt or no state yet.
        """
        starts = self.starts.setdefault((frame.serial, frame.index, id(layer)), [])
        starts.append(len(self.nodes))
        if len(starts) < 4 or len(self.nodes) < graph_breaks.DRIVER_NODES:
            return
        old, new = self.nodes[starts[-3] : starts[-2]], self.nodes[starts[-2] :]
        is_alike = len(new) >= _SHORTEST_TURN and [x.name for x in old] == [x.name for x in new]
        if is_alike and not any(x.grad_enabled for x in new) and _shapes(old) != _shapes(new):
            raise Retrace(_site(frame))


def _site(frame: Frame) -> Hashable:
    code = frame.listing.code
    return "driver", code.co_filename, code.co_firstlineno, frame.index


def _shapes(nodes: Sequence[Node]) -> list[object]:
    return [var.meta.shape for node in nodes for var in node.outputs if var]
