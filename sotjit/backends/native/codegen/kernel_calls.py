"""Hands a scheduled `KernelCall` to the planner that is registered for its primitive."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from sotjit.backends.native.codegen import loop_ops
from sotjit.backends.native.kernels import conv_chains
from sotjit.backends.native.kernels.arrays import Strided
from sotjit.backends.native.kernels.epilogue import Epilogue
from sotjit.backends.native.kernels.kernel import Vectors
from sotjit.backends.native.kernels.plan import PlannedLaunch
from sotjit.backends.native.kernels.registry import KERNELS
from sotjit.backends.native.schedule.launches import FusedLoop, KernelCall, StoredTensor
from sotjit.backends.native.schedule.layout import Access, Buffer
from sotjit.backends.native.target import Target
from sotjit.graph.ir import leaves
from sotjit.graph.sizes import Sym
from sotjit.prims.attributes import Conv
from sotjit.prims.primitives import Primitive


class PlanRequest(NamedTuple):
    """All that the plan of a kernel call depends on. Calls with equal requests share a plan."""

    prim: Primitive
    dtype: str
    attrs: object
    layouts: tuple[Strided, ...]
    dtypes: tuple[str, ...]
    epilogue: FusedLoop | None
    frozen: bool

    @classmethod
    def of(cls, call: KernelCall, frozen: bool) -> PlanRequest:
        layouts = tuple(Strided(x.shape, x.access.strides) for x in _tensors(call))
        dtypes = tuple(x.dtype for x in call.inputs)
        return cls(call.prim, call.dtype, call.attrs, layouts, dtypes, call.epilogue, frozen)

    def plan(self, target: Target) -> PlannedLaunch:
        spec, vectors = KERNELS[self.prim], Vectors(self.dtype, target)
        epilogue = self._epilogue(vectors)
        given = dict(attrs=self.attrs, dtypes=self.dtypes, epilogue=epilogue, frozen=self.frozen)
        return spec.plan(vectors, *self.layouts, **{name: given[name] for name in spec.keywords})

    def plan_link(self, target: Target) -> conv_chains.Link:
        """Plan the call as one link of a chain that runs band by band."""
        vectors = Vectors(self.dtype, target)
        assert isinstance(self.attrs, Conv)
        epilogue = self._epilogue(vectors)
        return conv_chains.link(vectors, self.prim, self.layouts, self.attrs, epilogue)

    def _epilogue(self, vectors: Vectors) -> Epilogue | None:
        return self.epilogue and loop_ops.epilogue_of(self.epilogue, vectors)


def _tensors(call: KernelCall) -> list[StoredTensor]:
    """The call's tensors in a planner's order: required arguments, results, optional arguments."""
    return [*call.inputs[: call.prim.arity], *call.outputs, *call.inputs[call.prim.arity :]]


def operands(call: KernelCall) -> list[Access]:
    """The places whose addresses the call's launch is given, in order."""
    return [*(tensor.access for tensor in _tensors(call)), *call.extras]


def frozen_weight(call: KernelCall, frozen: Collection[Buffer]) -> Access | None:
    """The call's second argument, if its kernel can pack it and it is the same in every run."""
    if "frozen" not in KERNELS[call.prim].keywords:
        return None
    weight = call.inputs[1]
    is_symbolic = any(isinstance(x, Sym) for x in leaves(weight))
    return weight.access if weight.access.buffer in frozen and not is_symbolic else None


def label(call: KernelCall) -> str:
    """The call's name in a profile, such as "conv 3x3, 8 to 16 channels"."""
    shapes = [x.shape for x in call.inputs]
    return KERNELS[call.prim].label(call.prim, call.attrs, shapes, call.outputs[0].shape)
