"""Prints, as JSON, the machine's measured peak FLOP/s and the FLOPs of some workloads."""

import ctypes
import json
import math
import sys
import time

from paddle import nn

from benchmarks.workloads import paddle_workloads
from sotjit.backends.native.llvm import linker, objects
from sotjit.backends.native.llvm.irbuilder import FLOATS, INT, PTR, FunctionBuilder, Pointer
from sotjit.backends.native.target import Target


def flops_per_second() -> float:
    """Measures one core's peak float32 FLOP/s, with independent multiply-adds in registers."""
    target = Target.host()
    f, lanes, chains = FunctionBuilder(), target.lanes(4), target.vector_registers * 3 // 4
    data, count = Pointer(f.parameter(PTR), FLOATS["float32"]), f.parameter(INT)
    factor = data.load(lanes)
    sums = [f.variable(factor.type, (data + i).load(lanes)) for i in range(chains)]
    for _ in f.range(0, count, unroll=4):
        for total in sums:
            total.set(factor.fma(factor, total))
    data.store(sum(sums[1:], sums[0]))
    library = linker.link(objects.compile_ir(f.define("@spin"), "spin", target))
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.address)
    zeros, turns, best = (ctypes.c_float * (lanes + chains))(), 1 << 22, math.inf
    for _ in range(50):
        start = time.perf_counter()
        spin(zeros, turns)
        best = min(best, time.perf_counter() - start)
    return 2 * lanes * chains * turns / best


def flops_per_step(workload: str) -> int:
    """Counts the FLOPs of a step's matrix products and convolutions, by the direct algorithms."""
    step, counts = getattr(paddle_workloads, workload)(lambda function: function), []

    def count(layer, inputs, output):
        if isinstance(layer, nn.Linear):
            counts.append(layer.weight.shape[0] * math.prod(output.shape))
        elif isinstance(layer, nn.Conv2D):
            counts.append(math.prod(layer.weight.shape[1:] + output.shape))
        elif isinstance(layer, nn.MultiHeadAttention):
            counts.append(2 * output.shape[1] * math.prod(output.shape))

    for layer in step.model.sublayers():
        layer.register_forward_post_hook(count)
    step()
    return 2 * sum(counts) * step.passes


if __name__ == "__main__":
    facts = {"cpu": str(Target.host()), "peak": flops_per_second()}
    print(json.dumps(facts | {"flops": {name: flops_per_step(name) for name in sys.argv[1:]}}))
