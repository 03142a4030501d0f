"""The registry of kernels: which function plans the launch of each compound primitive.

A kernel's module registers its planner, and importing the package imports every module in it. So
the scheduler and the code generator name no kernel:

    @implements(prims.SCAN)
    def scan(vectors: Vectors, x: Strided, out: Strided, *, attrs: Scan) -> PlannedLaunch: ...

A planner takes the layouts of the primitive's required arguments, then of its results, and then of
its optional arguments. Sizes may be symbolic but are never 0. Strides are arbitrary, except that a
result with an epilogue has adjacent columns or channels. Results overlap nothing.

It is also given those of these keywords that it names:

- `attrs`: the primitive's attributes.
- `dtypes`: the dtypes of the primitive's arguments.
- `epilogue`: a pointwise function to apply to the result, or None.
- `frozen`: whether the second argument is a frozen weight, which may be packed once for all calls.

At run time the launch gets its operands' addresses in the order of the layouts. Those of the
epilogue's extra operands follow, and last that of any packed weight.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from sotjit.backends.native.kernels.plan import PlannedLaunch
from sotjit.graph.sizes import Size
from sotjit.prims.primitives import Primitive

Planner = TypeVar("Planner", bound=Callable[..., PlannedLaunch])
Shapes: TypeAlias = Sequence[Sequence[Size]]
# From a primitive, its attributes, and the shapes of its arguments and of its first result.
Labeller: TypeAlias = Callable[[Primitive, Any, Shapes, Sequence[Size]], str]


class KernelSpec(NamedTuple):
    """All that the scheduler and the code generator know about one primitive's kernel."""

    plan: Callable[..., PlannedLaunch]
    keywords: frozenset[str]  # Those that `plan` takes.
    label: Labeller
    result_like: int | None
    any_order: bool

    @property
    def takes_epilogue(self) -> bool:
        return "epilogue" in self.keywords


KERNELS: dict[Primitive, KernelSpec] = {}


def dims(sizes: Iterable[Size]) -> str:
    """Sizes as a profile shows them, such as "?x64". Those that vary between calls are "?"."""
    return "x".join(str(n) if isinstance(n, int) else "?" for n in sizes)


def _default_label(prim: Primitive, attrs: object, args: Shapes, result: Sequence[Size]) -> str:
    return f"{prim} of {', '.join(map(dims, args))}"


def implements(
    prim: Primitive,
    label: Labeller = _default_label,
    result_like: int | None = None,
    any_order: bool = False,
) -> Callable[[Planner], Planner]:
    """Register the decorated function as the planner of a compound primitive's kernel.

    `label` names its launches in profiles. `result_like` is the position of an argument whose order
    of axes in memory the result should share, if that keeps its last axis innermost or the kernel
    takes `any_order`. Otherwise results are row-major or channels-last.
    """

    def register(plan: Planner) -> Planner:
        assert prim not in KERNELS, f"{prim} has a kernel already"
        parameters = inspect.signature(plan).parameters.values()
        keywords = frozenset(x.name for x in parameters if x.kind is x.KEYWORD_ONLY)
        KERNELS[prim] = KernelSpec(plan, keywords, label, result_like, any_order)
        return plan

    return register
