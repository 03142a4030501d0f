"""The vector width follows the CPU, and the parallel loop runs each task once."""

import ctypes
import multiprocessing

import llvmlite.binding as llvm
import numpy as np
import pytest

from sotjit.backends.native.kernels import microkernels
from sotjit.backends.native.llvm import machine
from sotjit.backends.native.runtime import threads

COUNT_VISITS = """
define internal void @visit(ptr %visits, i64 %task, i64 %thread) {
  %cell = getelementptr [4 x i64], ptr %visits, i64 %task, i64 %thread
  atomicrmw add ptr %cell, i64 1 monotonic
  ret void
}
define void @visit_all(ptr %visits, i64 %tasks, i64 %threads) {
  call void @parallel_for(ptr @visit, ptr %visits, i64 %tasks, i64 %threads)
  ret void
}
"""


@pytest.mark.parametrize(
    "triple, features, expected",
    [
        ("x86_64-linux-gnu", "+avx2,+avx512f", ("AVX-512", 64, 32)),
        ("x86_64-linux-gnu", "+avx2,-avx512f", ("AVX2", 32, 16)),
        ("x86_64-linux-gnu", "+sse2,-avx2", ("baseline", 16, 16)),
        ("aarch64-linux-gnu", "", ("NEON", 16, 32)),
    ],
)
def test_the_instruction_set_follows_the_features(triple, features, expected):
    assert machine.instruction_set(triple, features) == expected


@pytest.mark.parametrize(
    "triple, cpu, vector_bytes",
    [("x86_64-linux-gnu", "skylake-avx512", 64), ("aarch64-linux-gnu", "neoverse-n1", 16)],
)
def test_the_microkernel_compiles_for_other_cpus(triple, cpu, vector_bytes, monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        llvm.Target.from_triple(triple)
    except RuntimeError:
        pytest.skip(f"this build of llvmlite has no {triple}")
    monkeypatch.setattr(machine, "VECTOR_BYTES", vector_bytes)
    monkeypatch.setattr(machine, "VECTOR_REGISTERS", 32)
    function = microkernels.Kernel("float32")
    microkernels.multiply_tiles.__wrapped__(function)
    assert machine.object_code(function.define("@tiles"), triple, cpu, "").startswith(b"\x7fELF")


def visit(tasks, team):
    (address,) = machine.compile_ir(COUNT_VISITS + threads.PARALLEL_FOR, "visit_all")
    visits = np.zeros((tasks, 4), np.int64)
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(address)(visits.ctypes.data, tasks, team)
    assert (visits[:, :team].sum(axis=1) == 1).all()
    assert not visits[:, team:].any()


@pytest.mark.parametrize("tasks", [0, 1, 2, 10_007])
@pytest.mark.parametrize("team", [1, 3])
def test_each_task_runs_once(tasks, team):
    visit(tasks, team)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_the_pool():
    visit(100, 2)
    child = multiprocessing.get_context("fork").Process(target=visit, args=(100, 2), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_only_large_work_gets_threads(monkeypatch):
    monkeypatch.setenv("SOTJIT_NUM_THREADS", "4")
    assert (threads.worth(1e3), threads.worth(1e9)) == (1, 4 if threads._pool else 1)
