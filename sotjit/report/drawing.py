"""Draws a graph as SVG: top to bottom, with the nodes of one kernel in one colour."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape

from sotjit.diagnostics.events import FragmentInfo
from sotjit.graph.ir import Node, Var
from sotjit.report.phrases import clipped, place
from sotjit.report.repeats import Repeat

_WIDTH, _HEIGHT, _STEP_X, _STEP_Y, _MARGIN = 196, 38, 226, 58, 12
_COLUMNS = 4  # More would need scrolling sideways; a full row spills into the next.
_COLOURS = 6
_TITLE = 17  # Characters.
_LABEL, _GAP = 24, 8  # The heights that a frame takes above and below its boxes.


@dataclass(eq=False)
class _NodeBox:
    title: str
    shape: str
    tag: str
    style: str
    tooltip: str
    parents: list[_NodeBox] = field(default_factory=list)
    is_output: bool = False
    column: int = 0
    y: int = 0

    @property
    def x(self) -> int:
        return _MARGIN + self.column * _STEP_X


@dataclass(eq=False)
class _RepeatBorder:
    """The labelled border that is drawn around the first iteration of a repeated run of ops."""

    label: str
    parts: list[_NodeBox | _RepeatBorder]


def draw(info: FragmentInfo, parts: Sequence[Node | Repeat]) -> str:
    maker = _BoxMaker(info)
    made = maker.make(parts)
    layout = _BoxPlacer(maker.boxes)
    layout.add(made)
    width = max(box.x for box in maker.boxes) + _STEP_X + _MARGIN
    height = layout.bottom
    edges = "".join(_edge(parent, box) for box in maker.boxes for parent in box.parents)
    frames = "".join(_frame(*frame, width) for frame in layout.frames)
    return (
        f'<svg width="{width}" height="{height}" viewBox="0 0 {width} {height}">{frames}'
        f'<path class="edges" d="{edges}"/>{"".join(map(_shape, maker.boxes))}</svg>'
    )


class _BoxMaker:
    """Makes a box for each node and input of a graph. Parameters appear only in tooltips."""

    def __init__(self, info: FragmentInfo) -> None:
        assert info.graph
        self.kernels, self.names = info.kernels(), info.names
        self.parameters, self.outputs = set(info.graph.parameters), set(info.graph.outputs)
        self.colours: dict[int, int] = {}  # By kernel, in turn, so that neighbours differ.
        self.boxes: list[_NodeBox] = []
        self.makers: dict[Var, _NodeBox] = {}
        self.of_node: dict[Node, _NodeBox] = {}

    def make(self, parts: Sequence[Node | Repeat]) -> list[_NodeBox | _RepeatBorder]:
        made: list[_NodeBox | _RepeatBorder] = []
        for part in parts:
            if isinstance(part, Node):
                made += self._boxes(part)
                continue
            made.append(_RepeatBorder(f"{part.times} times", self.make(part.body)))
            for earlier, node in zip(part.nodes, part.nodes[part.period :]):
                self._stand_for(node, self.of_node[earlier])
        return made

    def _stand_for(self, node: Node, box: _NodeBox) -> None:
        self.of_node[node] = box
        self.makers.update(dict.fromkeys(filter(None, node.outputs), box))
        box.is_output |= not self.outputs.isdisjoint(node.outputs)

    def _boxes(self, node: Node) -> list[_NodeBox]:
        """The boxes of the inputs that a node is the first to read, and then the node's own."""
        inputs, makers = list(dict.fromkeys(node.inputs)), self.makers
        new = {
            var: _NodeBox(
                _tail(self.names.get(var.name, var.name)),
                str(var.meta),
                "input",
                "input",
                self._fact(var),
            )
            for var in inputs
            if var not in makers and var not in self.parameters
        }
        makers.update(new)
        kernel = self.kernels.get(node)
        facts = [str(node), *map(self._fact, inputs)]
        box = _NodeBox(
            node.name,
            ", ".join(str(var.meta) for var in node.outputs if var),
            f"kernel {kernel}" if kernel else "eager",
            f"k{self.colours.setdefault(kernel, len(self.colours)) % _COLOURS}"
            if kernel
            else "eager",
            "\n".join([place(node.filename, node.lineno), *facts]),
            list(dict.fromkeys(makers[var] for var in inputs if var in makers)),
        )
        self._stand_for(node, box)
        self.boxes += [*new.values(), box]
        return [*new.values(), box]

    def _fact(self, var: Var) -> str:
        known = f" = {self.names[var.name]}" if var.name in self.names else ""
        return f"{var}: {var.meta}{known}"


class _BoxPlacer:
    """Lays out a graph's boxes: each below its parents, and clear of the edges that pass by."""

    def __init__(self, boxes: list[_NodeBox]) -> None:
        self.waiting = Counter(parent for box in boxes for parent in box.parents)
        self.lowest: list[_NodeBox | None] = [None] * _COLUMNS
        self.top = self.latest = self.bottom = _MARGIN  # No further box lies above `top`.
        self.frames: list[tuple[str, int, int, int]] = []

    def add(self, parts: list[_NodeBox | _RepeatBorder], depth: int = 0) -> None:
        for part in parts:
            if isinstance(part, _NodeBox):
                self._place(part)
                continue
            start, at = self.bottom - _GAP, len(self.frames)
            self.top = self.bottom = start + _LABEL
            self.add(part.parts, depth + 1)
            self.frames.insert(at, (part.label, start, self.bottom - _GAP, depth))
            self.top = self.bottom = self.bottom + _GAP

    def _place(self, box: _NodeBox) -> None:
        self.waiting.subtract(box.parents)
        below = max((parent.y + _STEP_Y for parent in box.parents), default=self.latest)
        near = max(box.parents, key=lambda parent: parent.y).column if box.parents else 0
        choices = [
            (
                bool(above and self.waiting[above]),
                max(below, self.top, above.y + _STEP_Y if above else 0),
                abs(column - near),
                column,
            )
            for column, above in enumerate(self.lowest)
        ]
        _, box.y, _, box.column = min(choices)
        self.lowest[box.column], self.latest = box, box.y
        self.bottom = max(self.bottom, box.y + _STEP_Y)


def _tail(name: str) -> str:
    """Shorten a long attribute path from the left, as its end says most."""
    return clipped(name[::-1], _TITLE)[::-1]


def _frame(label: str, top: int, bottom: int, depth: int, width: int) -> str:
    left = 2 + 3 * min(depth, 3)
    return (
        f'<path class="repeat" d="M{left} {top}H{width - left}V{bottom}H{left}Z"/>'
        f'<text x="{left + 8}" y="{top + 16}" class="times">{label}</text>'
    )


def _edge(parent: _NodeBox, child: _NodeBox) -> str:
    """The SVG path of an edge: down the parent's column, and across just above the child."""
    x1, x2, turn = parent.x + _WIDTH // 2, child.x + _WIDTH // 2, child.y - _STEP_Y + _HEIGHT
    x2 += 24 * ((x1 > x2) - (x1 < x2))
    return f"M{x1} {parent.y + _HEIGHT}V{turn}C{x1} {child.y - 4} {x2} {turn + 4} {x2} {child.y}"


def _shape(box: _NodeBox) -> str:
    return (
        f'<g class="{box.style}{" output" * box.is_output}" transform="translate({box.x} {box.y})">'
        f"<title>{escape(clipped(box.tooltip, 400))}</title>"
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="6"/>'
        f'<text x="8" y="16" class="op">{escape(clipped(box.title, _TITLE))}</text>'
        f'<text x="{_WIDTH - 8}" y="16" class="tag">{box.tag}</text>'
        f'<text x="8" y="31">{escape(clipped(box.shape, 27))}</text></g>'
    )
