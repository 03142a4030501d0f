"""A graph's ops as lines of text, each with its kernel and its line of source."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from sotjit.diagnostics.events import FragmentInfo
from sotjit.graph.ir import Node
from sotjit.report.phrases import brief, count
from sotjit.report.repeats import Repeat


def lines(
    rows: Sequence[tuple[int, Node | Repeat]], kernels: Mapping[Node, int], width: int
) -> list[str]:
    texts = ["  " * depth + _text(part, width - 2 * depth) for depth, part in rows]
    widest, result = max(map(len, texts), default=0), []
    for (_, part), text in zip(rows, texts):
        if isinstance(part, Node):
            runs = f"kernel {kernels[part]}" if part in kernels else "eager"
            result.append(f"{runs:<11} {text:<{widest}}  {where(part)}")
        else:
            result.append(f"{'':<11} {text}")
    return result


def legend(rows: Sequence[tuple[int, Node | Repeat]], info: FragmentInfo) -> list[str]:
    """Lines that give the user's names for the listed ops' inputs and symbols, parameters last."""
    assert info.graph
    read = {var.name for _, part in rows if isinstance(part, Node) for var in part.inputs}
    read.update(map(repr, info.graph.symbols))
    parameters = {var.name for var in info.graph.parameters}
    shown = sorted(filter(read.__contains__, info.names), key=parameters.__contains__)
    return [f"{name} = {info.names[name]}" for name in shown]


def where(node: Node) -> str:
    return f"{os.path.basename(node.filename)}:{node.lineno}"


def _text(part: Node | Repeat, width: int) -> str:
    if isinstance(part, Node):
        return brief(part, width)
    return f"{part.times} times, {count(part.period, 'op')} each:"
