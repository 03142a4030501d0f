"""Code is compiled for the target that is passed in, and threads are used as it allows."""

import concurrent.futures
import dataclasses
import itertools
import multiprocessing
import re

import llvmlite.binding as llvm
import numpy as np
import pytest
from support.kernel_harness import Machine

from sotjit.backends.native import target as target_module
from sotjit.backends.native.codegen.assemble import (
    BufferInterface,
    LaunchDescriptor,
    LaunchKind,
    build_routine,
)
from sotjit.backends.native.executable.formulas import NUM_THREADS
from sotjit.backends.native.kernels.arrays import Strided
from sotjit.backends.native.kernels.kernel import Vectors
from sotjit.backends.native.kernels.matmul import matmul
from sotjit.backends.native.kernels.microkernels import table
from sotjit.backends.native.kernels.packed import packed_matmul
from sotjit.backends.native.kernels.tasks import num_threads_for
from sotjit.backends.native.llvm import objects
from sotjit.backends.native.runtime.loader import load
from sotjit.backends.native.target import Target
from sotjit.graph.sizes import substitute
from sotjit.prims.attributes import Packed
from sotjit.prims.weight_formats import FORMATS


@pytest.mark.parametrize(
    "triple, features, expected",
    [
        ("x86_64-linux-gnu", "+avx2,+avx512f", ("cpu with AVX-512 (512-bit vectors)", 32)),
        ("x86_64-linux-gnu", "+avx2,-avx512f", ("cpu with AVX2 (256-bit vectors)", 16)),
        ("x86_64-linux-gnu", "+sse2,-avx2", ("cpu with baseline (128-bit vectors)", 16)),
        ("aarch64-linux-gnu", "", ("cpu with NEON (128-bit vectors)", 32)),
    ],
)
def test_the_instruction_set_follows_the_features(triple, features, expected):
    target = Target.of(triple, "cpu", features)
    assert (str(target), target.vector_registers) == expected


def product_for(target, formats=()):
    square, vectors = Strided.dense((64, 64)), Vectors("float32", target)
    launches = [matmul(vectors, square, square, square)]
    for name in formats:
        packed = Packed(FORMATS[name], 64, 64)
        matrix = Strided.dense((packed.format.words(64, 64),))
        launches.append(packed_matmul(vectors, square, matrix, square, attrs=packed))
    described = [
        LaunchDescriptor("kernel", LaunchKind.PLAN, launch.descriptor, []) for launch in launches
    ]
    return build_routine(described, BufferInterface([]), [], (), target).executable


@pytest.mark.parametrize(
    "triple, cpu, features, elf_machine",
    [
        ("x86_64-linux-gnu", "skylake-avx512", "+avx512f,+avx512bw", 62),
        ("x86_64-linux-gnu", "alderlake", "+avx2,+avxvnni", 62),
        ("x86_64-linux-gnu", "icelake-server", "+avx512f,+avx512vnni", 62),
        ("aarch64-linux-gnu", "cortex-a72", "", 183),
        ("aarch64-linux-gnu", "neoverse-n1", "+dotprod", 183),
    ],
)
def test_an_executable_can_be_built_for_another_cpu(triple, cpu, features, elf_machine):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        llvm.Target.from_triple(triple)
    except RuntimeError:
        pytest.skip(f"this build of llvmlite has no {triple}")
    modules = product_for(Target.of(triple, cpu, features), FORMATS).modules
    assert {(code[:4], code[18]) for _, code in modules} == {(b"\x7fELF", elf_machine)}


def test_code_for_another_cpu_is_not_run():
    executable = product_for(dataclasses.replace(Target.host(), cpu="generic"))
    with pytest.raises(ValueError, match=r"this code is for generic with .*, but the CPU is"):
        load(executable)()


def multiply(batch, threads):
    a, out = np.ones((batch, 128, 128), "float32"), np.zeros((batch, 128, 128), "float32")
    Machine(threads=threads).run(matmul, a, a, out)
    assert (out == 128).all()


@pytest.mark.parametrize("batch", [1, 2, 101])
def test_teams_may_grow_and_shrink(batch):
    for threads in (1, 4, 2, 3):
        multiply(batch, threads)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_the_pool():
    multiply(8, 2)
    child = multiprocessing.get_context("fork").Process(target=multiply, args=(8, 2), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_only_large_work_gets_threads():
    assert num_threads_for(10**3) == 1
    assert substitute(num_threads_for(10**9), {NUM_THREADS: 4}) == 4


def test_features_that_no_code_uses_do_not_tell_hosts_apart():
    plain, hidden = (target_module._useful(f"+avx2,{x}rtm,-avx512f,{x}pku") for x in "+-")
    assert plain == hidden == "+avx2,-rtm,-avx512f,-pku"


def test_threads_that_call_at_once_share_the_helpers():
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(multiply, [1, 2, 9, 30] * 10, itertools.cycle([2, 3, 4])))


@pytest.mark.parametrize(
    ("cpu", "features"), [("znver3", "+avx2,+fma"), ("icelake-server", "+avx512f")]
)
def test_a_products_inner_loop_keeps_its_sums_in_registers(cpu, features, monkeypatch):
    """Whether LLVM spills them depends on small things, and halves the speed."""
    monkeypatch.setattr(
        llvm.TargetMachine, "emit_object", lambda *x: x[0].emit_assembly(x[1]).encode()
    )
    target = Target.of("x86_64-linux-gnu", cpu, features)
    micro = table.select(target, "float32")
    code = micro.gemm(Vectors("float32", target), micro, micro.nr).words[0]
    text = objects.object_code(code.write(*code.arguments), target, {}).decode()
    loops = [block.split("\tj")[0] for block in text.split("\n.LBB") if block.count("vfmadd") > 3]
    assert loops and not any(re.search(r"mm.*%rsp\)|\(%rsp\).*mm", loop) for loop in loops)
