"""Draws a graph as SVG: top to bottom, with the nodes of one kernel in one colour."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from html import escape

from sotjit.graph.ir import Graph, Node, Var
from sotjit.report.findings import clipped, place

_WIDTH, _HEIGHT, _STEP_X, _STEP_Y, _MARGIN = 196, 38, 226, 58, 12
_COLUMNS = 4  # More would need scrolling sideways; a full row spills into the next.
_COLOURS = 6


@dataclass(eq=False)
class _Box:
    title: str
    shape: str
    tag: str
    style: str
    tooltip: str
    parents: list[_Box] = field(default_factory=list)
    row: int = 0
    column: int = 0

    @property
    def x(self) -> int:
        return _MARGIN + self.column * _STEP_X

    @property
    def y(self) -> int:
        return _MARGIN + self.row * _STEP_Y


def draw(graph: Graph, kernels: Mapping[Node, int]) -> str:
    boxes = _boxes(graph, kernels)
    _arrange(boxes)
    width = max(box.x for box in boxes) + _STEP_X + _MARGIN
    height = max(box.y for box in boxes) + _HEIGHT + _MARGIN
    edges = "".join(_edge(parent, box) for box in boxes for parent in box.parents)
    return (
        f'<svg width="{width}" height="{height}" viewBox="0 0 {width} {height}">'
        f'<path class="edges" d="{edges}"/>{"".join(map(_shape, boxes))}</svg>'
    )


def _boxes(graph: Graph, kernels: Mapping[Node, int]) -> list[_Box]:
    """In program order. Parameters would double the count, so they are only in the tooltips."""
    boxes: list[_Box] = []
    makers: dict[Var, _Box] = {}
    parameters, outputs = set(graph.parameters), set(graph.outputs)
    for node in graph.nodes:
        inputs = list(dict.fromkeys(node.inputs))
        for var in inputs:
            if var not in makers and var not in parameters:
                makers[var] = _Box(var.name, str(var.meta), "input", "input", f"{var}: {var.meta}")
                boxes.append(makers[var])
        results = list(filter(None, node.outputs))
        kernel = kernels.get(node)
        style = f"k{kernel % _COLOURS}" if kernel else "eager"
        facts = [str(node), *(f"{var}: {var.meta}" for var in inputs)]
        box = _Box(
            node.name,
            ", ".join(str(var.meta) for var in results),
            f"kernel {kernel}" if kernel else "eager",
            f"{style} output" if outputs.intersection(results) else style,
            "\n".join([*facts, place(node.filename, node.lineno)]),
            list(dict.fromkeys(makers[var] for var in inputs if var in makers)),
        )
        boxes.append(box)
        makers.update(dict.fromkeys(results, box))
    return boxes


def _arrange(boxes: list[_Box]) -> None:
    """Put each box under its parents, out of the columns that their other edges run down."""
    waiting = dict.fromkeys(boxes, 0)
    for box in boxes:
        for parent in box.parents:
            waiting[parent] += 1
    lowest: list[_Box | None] = [None] * _COLUMNS
    latest = 0
    for box in boxes:
        for parent in box.parents:
            waiting[parent] -= 1
        below = max((parent.row + 1 for parent in box.parents), default=latest)
        near = max(box.parents, key=lambda parent: parent.row).column if box.parents else 0
        choices = [
            (
                bool(above and waiting[above]),
                max(below, above.row + 1 if above else 0),
                abs(column - near),
                column,
            )
            for column, above in enumerate(lowest)
        ]
        _, box.row, _, box.column = min(choices)
        lowest[box.column], latest = box, box.row


def _edge(parent: _Box, child: _Box) -> str:
    """Down the parent's column, and across just above the child."""
    x1, x2, turn = parent.x + _WIDTH // 2, child.x + _WIDTH // 2, child.y - _STEP_Y + _HEIGHT
    x2 += 24 * ((x1 > x2) - (x1 < x2))
    return f"M{x1} {parent.y + _HEIGHT}V{turn}C{x1} {child.y - 4} {x2} {turn + 4} {x2} {child.y}"


def _shape(box: _Box) -> str:
    return (
        f'<g class="{box.style}" transform="translate({box.x} {box.y})">'
        f"<title>{escape(clipped(box.tooltip, 600))}</title>"
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="6"/>'
        f'<text x="8" y="16" class="op">{escape(clipped(box.title, 17))}</text>'
        f'<text x="{_WIDTH - 8}" y="16" class="tag">{box.tag}</text>'
        f'<text x="8" y="31">{escape(clipped(box.shape, 27))}</text></g>'
    )
