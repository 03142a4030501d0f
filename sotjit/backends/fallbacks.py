"""How a backend tells the layers above that compiled nodes had to run as their eager calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from sotjit.graph.ir import Node


class Fallback(NamedTuple):
    node: Node  # The one to blame.
    reason: str
    hint: str
    warns: bool = False  # It holds for the whole process, so the user is told, once.


LISTENERS: list[Callable[[Fallback], None]] = []


def announce(fallback: Fallback) -> None:
    for listener in LISTENERS:
        listener(fallback)
