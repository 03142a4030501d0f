"""A parallel loop for generated code, on the OpenMP pool that Paddle's oneDNN uses too."""

from __future__ import annotations

import ctypes
import os

from sotjit import config
from sotjit.backends.native.llvm import machine

# Waking a thread and moving data to its cache costs some microseconds.
_CYCLES_PER_THREAD = 40_000


def _find_pool() -> int | None:
    try:
        return ctypes.cast(ctypes.CDLL("libgomp.so.1").GOMP_parallel, ctypes.c_void_p).value
    except (OSError, AttributeError):
        return None


_pool = ctypes.c_void_p(_find_pool())
machine.define_symbol("sotjit_pool", ctypes.addressof(_pool))
# libgomp ends the threads that a team leaves out, so every team is as large as the largest so far.
_team = ctypes.c_int64(1)
machine.define_symbol("sotjit_team", ctypes.addressof(_team))
# A forked child has none of the pool's threads, and libgomp would wait for them for ever.
os.register_at_fork(after_in_child=lambda: setattr(_pool, "value", None))


def worth(cycles: float) -> int:
    """How many threads pay for work that takes one core about this many cycles."""
    if cycles < 2 * _CYCLES_PER_THREAD or not _pool:
        return 1
    return min(config.num_threads(), int(cycles // _CYCLES_PER_THREAD))


# `parallel_for` calls `body(context, task, thread)` for each task; `thread` is below `threads`.
# A job holds the body, the context, the number of tasks, the next task, the next thread and
# the number of threads.
PARALLEL_FOR = """
@sotjit_pool = external global ptr
@sotjit_team = external global i64
%Job = type {ptr, ptr, i64, i64, i64, i64}

define internal void @parallel_for.worker(ptr %job) nounwind {
entry:
  %fields = load {ptr, ptr, i64}, ptr %job
  %body = extractvalue {ptr, ptr, i64} %fields, 0
  %context = extractvalue {ptr, ptr, i64} %fields, 1
  %tasks = extractvalue {ptr, ptr, i64} %fields, 2
  %next_task = getelementptr i64, ptr %job, i64 3
  %next_thread = getelementptr i64, ptr %job, i64 4
  %thread = atomicrmw add ptr %next_thread, i64 1 monotonic
  %threads.at = getelementptr i64, ptr %job, i64 5
  %threads = load i64, ptr %threads.at
  %needed = icmp slt i64 %thread, %threads
  br i1 %needed, label %take, label %done
take:
  %task = atomicrmw add ptr %next_task, i64 1 monotonic
  %more = icmp slt i64 %task, %tasks
  br i1 %more, label %work, label %done
work:
  call void %body(ptr %context, i64 %task, i64 %thread)
  br label %take
done:
  ret void
}

define internal void @parallel_for(ptr %body, ptr %context, i64 %tasks, i64 %threads) nounwind {
entry:
  %job = alloca %Job, align 64
  %pool = load ptr, ptr @sotjit_pool
  %has_pool = icmp ne ptr %pool, null
  %useful = call i64 @llvm.smin.i64(i64 %tasks, i64 %threads)
  %several = icmp sgt i64 %useful, 1
  %shared = and i1 %has_pool, %several
  br i1 %shared, label %parallel, label %serial
parallel:
  %job.0 = insertvalue %Job zeroinitializer, ptr %body, 0
  %job.1 = insertvalue %Job %job.0, ptr %context, 1
  %job.2 = insertvalue %Job %job.1, i64 %tasks, 2
  %job.3 = insertvalue %Job %job.2, i64 %threads, 5
  store %Job %job.3, ptr %job
  %before = atomicrmw max ptr @sotjit_team, i64 %threads monotonic
  %largest = call i64 @llvm.smax.i64(i64 %before, i64 %threads)
  %team = trunc i64 %largest to i32
  call void %pool(ptr @parallel_for.worker, ptr %job, i32 %team, i32 0)
  br label %done
serial:
  %task = phi i64 [0, %entry], [%following, %work]
  %more = icmp slt i64 %task, %tasks
  br i1 %more, label %work, label %done
work:
  call void %body(ptr %context, i64 %task, i64 0)
  %following = add i64 %task, 1
  br label %serial
done:
  ret void
}
"""
