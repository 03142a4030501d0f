"""Numbers, times, places and ops in a few words."""

from __future__ import annotations

import os

from sotjit.diagnostics.events import FragmentInfo
from sotjit.directives.user_code import installed_path
from sotjit.graph.ir import Node


def fusion(info: FragmentInfo) -> str:
    """A phrase for how many of a graph's ops are fused into kernels, and how many are eager."""
    total, native = len(info.graph.nodes) if info.graph else 0, len(info.kernels())
    if not native:
        return f"{count(total, 'op')}, none fused{', as it runs only once' * info.is_transient}"
    fused = f"{native} fused into {count(len(info.groups), 'kernel')}"
    return f"{count(total, 'op')}, {fused}, {total - native} eager"


def timing(info: FragmentInfo) -> str:
    made = "loaded from the disk cache" if info.is_from_disk else "compiled"
    parts = [f"{made} in {duration(info.seconds)}"]
    if info.calls:
        parts.append(f"first call {duration(info.first_seconds)}")
    if info.calls > 1:
        parts.append(f"then {count(info.calls - 1, 'call')} of {later_call(info)}")
    return ", ".join(parts)


def later_call(info: FragmentInfo) -> str:
    return duration((info.run_seconds - info.first_seconds) / (info.calls - 1))


def brief(node: Node, width: int) -> str:
    """The call on one line, with only its first result, so that the op's name always shows."""
    call = str(node).partition(" = ")[2]
    results = [f"{var}: {var.meta}" for var in node.outputs if var]
    left = ", ".join([*results[:1], *["..."] * (len(results) > 1)]) or "_"
    return f"{left} = {clipped(' '.join(call.split()), max(width - len(left) - 3, 24))}"


def clipped(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def place(filename: str, lineno: int) -> str:
    return f"{short_path(filename)}:{lineno}"


def short_path(filename: str) -> str:
    return str(installed_path(filename) or filename.removeprefix(os.getcwd() + os.sep))
