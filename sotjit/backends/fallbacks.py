"""Lets a backend report that nodes which it was to compile run as their eager calls.

Backends may not import `diagnostics`, which counts and shows fallbacks, so that registers here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from sotjit.graph.ir import Node


class Fallback(NamedTuple):
    node: Node  # The one to blame.
    reason: str
    hint: str
    warns: bool = False  # It holds for the whole process, so the user is told, once.


_handler: Callable[[Fallback], None]


def set_handler(handler: Callable[[Fallback], None]) -> None:
    """Name the one function that receives all fallbacks. Importing sotjit does so."""
    global _handler
    _handler = handler


def announce(fallback: Fallback) -> None:
    _handler(fallback)
