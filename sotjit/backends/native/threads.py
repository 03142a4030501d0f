"""A parallel loop for generated code, on the OpenMP pool that Paddle's oneDNN uses too."""

from __future__ import annotations

import ctypes
import os

from sotjit import config
from sotjit.backends.native import machine

# Waking a thread and moving data to its cache costs some microseconds.
_CYCLES_PER_THREAD = 40_000


def _find_pool() -> int | None:
    try:
        return ctypes.cast(ctypes.CDLL("libgomp.so.1").GOMP_parallel, ctypes.c_void_p).value
    except (OSError, AttributeError):
        return None


_pool = ctypes.c_void_p(_find_pool())
machine.define_symbol("sotjit_pool", ctypes.addressof(_pool))
# A forked child has none of the pool's threads, and libgomp would wait for them for ever.
os.register_at_fork(after_in_child=lambda: setattr(_pool, "value", None))


def worth(cycles: float) -> int:
    """How many threads pay for work that takes one core about this many cycles."""
    if cycles < 2 * _CYCLES_PER_THREAD or not _pool:
        return 1
    return min(config.num_threads(), int(cycles // _CYCLES_PER_THREAD))


# `parallel_for` calls `body(context, task, thread)` for each task; `thread` is below `threads`.
# A job holds the body, the context, the number of tasks, the next task and the next thread.
PARALLEL_FOR = """
@sotjit_pool = external global ptr

define internal void @parallel_for.worker(ptr %job) nounwind {
entry:
  %fields = load {ptr, ptr, i64}, ptr %job
  %body = extractvalue {ptr, ptr, i64} %fields, 0
  %context = extractvalue {ptr, ptr, i64} %fields, 1
  %tasks = extractvalue {ptr, ptr, i64} %fields, 2
  %next_task = getelementptr i64, ptr %job, i64 3
  %next_thread = getelementptr i64, ptr %job, i64 4
  %thread = atomicrmw add ptr %next_thread, i64 1 monotonic
  br label %take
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
  %job = alloca {ptr, ptr, i64, i64, i64}, align 64
  %pool = load ptr, ptr @sotjit_pool
  %has_pool = icmp ne ptr %pool, null
  %useful = call i64 @llvm.smin.i64(i64 %tasks, i64 %threads)
  %several = icmp sgt i64 %useful, 1
  %shared = and i1 %has_pool, %several
  br i1 %shared, label %parallel, label %serial
parallel:
  %job.0 = insertvalue {ptr, ptr, i64, i64, i64} zeroinitializer, ptr %body, 0
  %job.1 = insertvalue {ptr, ptr, i64, i64, i64} %job.0, ptr %context, 1
  %job.2 = insertvalue {ptr, ptr, i64, i64, i64} %job.1, i64 %tasks, 2
  store {ptr, ptr, i64, i64, i64} %job.2, ptr %job
  %team = trunc i64 %threads to i32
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
