"""Kernels are found through the registry, and microkernels through their table."""

import dataclasses

import numpy as np
import pytest
from support.kernel_harness import Machine

from sotjit.backends.native.kernels.matmul import matmul
from sotjit.backends.native.kernels.microkernels import table
from sotjit.backends.native.kernels.registry import KERNELS
from sotjit.backends.native.llvm import dots
from sotjit.backends.native.target import Target
from sotjit.graph.dtypes import ITEM_SIZES
from sotjit.prims.primitives import TABLE, Kind


def test_exactly_the_compound_primitives_have_kernels():
    assert set(KERNELS) == {prim for prim in TABLE.values() if prim.kind is Kind.COMPOUND}


@pytest.mark.parametrize(
    ("triple", "features", "weights", "instruction", "tile"),
    [
        ("x86_64", "+avx2", "float32", dots.FMA, (6, 16, 1)),
        ("x86_64", "+avx512f", "float32", dots.FMA, (6, 64, 1)),
        ("x86_64", "+avx512f", "float64", dots.FMA, (6, 32, 1)),
        ("aarch64", "", "bfloat16", dots.FMA, (6, 16, 1)),
        ("x86_64", "+avx512f,+avx512bw,+avx512vnni", "int8", dots.VPDPBUSD, (4, 32, 4)),
        ("x86_64", "+avx512f,+avxvnni,+ssse3", "int8", dots.PORTABLE, (4, 32, 2)),
        ("x86_64", "+avx2,+ssse3", "int8", dots.PMADDWD, (4, 16, 2)),
        ("x86_64", "+avx2,+ssse3", "int4", dots.PMADDUBSW, (4, 16, 4)),
        ("aarch64", "+dotprod", "int4", dots.SDOT, (4, 8, 4)),
        ("aarch64", "", "int4", dots.PORTABLE, (4, 8, 2)),
    ],
)
def test_the_microkernel_follows_the_target(triple, features, weights, instruction, tile):
    micro = table.select(Target.of(triple, "cpu", features), weights)
    assert (micro.instruction, (micro.mr, micro.nr, micro.kr)) == (instruction, tile)


def test_the_inputs_of_one_instruction_fill_an_accumulator():
    for row in table.MICROKERNELS:
        assert row.kr * ITEM_SIZES[row.input_dtype] == ITEM_SIZES[row.accumulator_dtype]


@pytest.mark.parametrize(("mr", "nr_vectors"), [(5, 3), (8, 1)])
def test_a_new_row_needs_no_other_change(mr, nr_vectors, monkeypatch):
    row = table.MICROKERNELS[0]._replace(mr=mr, nr_vectors=nr_vectors, registers=0)
    monkeypatch.setattr(table, "MICROKERNELS", (row, *table.MICROKERNELS))
    host = Target.host()
    target = dataclasses.replace(host, tuning=host.tuning._replace(mc=10 * mr))  # Not yet cached.
    assert table.select(target, "float32").mr == mr
    random = np.random.default_rng(0)
    for rows in (*range(1, 18), 131):
        a, b = (random.standard_normal(x, "float32") for x in ((rows, 600), (600, 150)))
        for left in (a, np.asfortranarray(a)):
            Machine(target=target).run(matmul, left, b, out := np.empty((rows, 150), "float32"))
            np.testing.assert_allclose(out, a @ b, atol=1e-3)
    table.select.cache_clear()
