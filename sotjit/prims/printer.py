"""A computation as text, with one line for each primitive."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Composite, Contents
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.traversal import reachable


def render(computation: Computation) -> str:
    """Print a computation: its frozen values, its forward pass and each backward pass.

    A value is listed only in the first section that computes it. Constants are printed inline.
    """
    values, inputs = computation.values, computation.inputs
    names = {value: var.name for var, value in inputs.items()}
    names |= {value: f"derived{k}" for k, value in enumerate(computation.derived)}
    names |= {each.seed: f"d_{var}" for var, each in computation.gradients.items()}
    text = _Printer(names)
    lines = [f"forward({', '.join(map(text.declared, inputs.values()))}):"]
    if computation.derived:
        lines[:0] = ["once:", *text.part({names[x]: y for x, y in computation.derived.items()})]
    results = {var.name: values[var] for var in (*computation.outputs, *computation.updated)}
    lines += text.part(results, computation.checks)
    for seed, gradients, _ in computation.gradients.values():
        lines.append(f"backward({text.declared(seed)}):")
        lines += text.part({f"d_{var}": value for var, value in gradients.items()})
    return "\n".join(lines)


class _Printer:
    """Prints values, numbered in order of appearance so that equal computations read the same."""

    def __init__(self, inputs: Mapping[Expr, str]) -> None:
        self.names, self.count = dict(inputs), 0

    def declared(self, value: Expr) -> str:
        return f"{self.names[value]}: {value.dtype}[{', '.join(map(str, value.shape))}]"

    def part(self, results: Mapping[str, Expr], checks: Sequence[Expr] = ()) -> Iterator[str]:
        for value in reachable([*results.values(), *checks], self.names):
            if value.prim is prims.CONST:
                self.names[value] = repr(value.number)
            elif value not in self.names:
                self.names[value], self.count = f"%{self.count}", self.count + 1
                words = [*(self.names[arg] for arg in value.args), *_attributes(value)]
                note = "  # half" if value.half else ""
                yield f"    {self.declared(value)} = {value.prim}({', '.join(words)}){note}"
        for name, value in results.items():
            yield f"    {name} = {self.names[value]}"


def _attributes(value: Expr) -> list[str]:
    if isinstance(value.attrs, Contents):
        return [f"<{len(value.attrs.data)} bytes>"]
    if isinstance(value.attrs, Composite):
        return [repr(value.attrs.pattern)] if value.attrs.pattern else []
    fields = getattr(value.attrs, "_fields", ())
    return [f"{name}={getattr(value.attrs, name)!r}" for name in fields]
