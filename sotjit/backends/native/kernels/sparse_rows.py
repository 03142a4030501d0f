"""The kernels that look up each row number of a sparse gradient among all of them."""

from __future__ import annotations

import functools

from sotjit.backends.native.kernels.arrays import Strided
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan
from sotjit.backends.native.kernels.registry import implements
from sotjit.backends.native.llvm.irbuilder import INT, Register
from sotjit.prims.lowerings.sparse_rows import FIRST_OCCURRENCE, IS_FOUND

_GOLDEN = 0x61C8864680B583EB  # The multiplier of Fibonacci hashing.
_SLOTS_PER_KEY = 2


@kernel
def find_first(f: KernelBuilder) -> None:
    """Uses a hash table. Each slot holds the position of a key, or -1."""
    operands, slots, _ = f.stage()
    keys, out = f.operands(operands, 2)
    capacity = _SLOTS_PER_KEY * f["count"]
    for at, mask in f.vector_range(0, capacity):
        (slots + at).store(f.constant(f.vector_type, -1), mask)

    def holds_another(slot: Register, key: Register) -> Register:
        return (slots[slot] >= 0) & key.differs(keys[slots[slot].at_least(0) * f["key_stride"]])

    for at in f.range(0, f["count"]):
        key = keys[at * f["key_stride"]]
        slot = f.variable(INT, (key * _GOLDEN >> 33 & 2**31 - 1) * capacity >> 31)
        with f.repeat(functools.partial(holds_another, slot, key)):
            slot.set((slot + 1).equals(capacity).select(0, slot + 1))
        first = (slots[slot] < 0).select(at, slots[slot])
        slots[slot] = out[at * f["out_stride"]] = first


@implements(FIRST_OCCURRENCE)
def first_occurrence(vectors: Vectors, keys: Strided, out: Strided) -> PlannedLaunch:
    plan, count = StagePlan(vectors, [keys, out]), keys.shape[0]
    body = find_first(vectors, count=count, key_stride=keys.strides[0], out_stride=out.strides[0])
    plan.add(body, plan.operands, 1, 1, _SLOTS_PER_KEY * count)
    return plan.finish()


@kernel
def search_each(f: KernelBuilder) -> None:
    """Probes the same keys as Paddle's `BinarySearch`, which stops at the first equal one."""
    keys, out = f.operands(f.stage()[0], 2)
    for at in f.range(0, f["count"]):
        key, found = keys[at * f["key_stride"]], f.variable(INT, 0)
        low, high = f.variable(INT, 0), f.variable(INT, f["count"] - 1)
        with f.repeat(lambda: (low <= high) & found.equals(0)):  # noqa: B023
            middle = (low + high) >> 1
            probe = keys[middle * f["key_stride"]]
            found.set(probe.equals(key).cast("zext", "i64"))
            low.set((probe < key).select(middle + 1, low))
            high.set((probe < key).select(high, middle - 1))
        out[at * f["out_stride"]] = found


@implements(IS_FOUND)
def is_found(vectors: Vectors, keys: Strided, out: Strided) -> PlannedLaunch:
    plan, count = StagePlan(vectors, [keys, out]), keys.shape[0]
    body = search_each(vectors, count=count, key_stride=keys.strides[0], out_stride=out.strides[0])
    plan.add(body, plan.operands, 1, 1)
    return plan.finish()
