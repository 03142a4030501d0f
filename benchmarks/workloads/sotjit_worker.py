"""The worker process of sotjit's engines. Only it imports sotjit, which costs memory."""

import functools

import paddle

import sotjit
from benchmarks.harness import worker
from benchmarks.training import paddle_steps
from benchmarks.workloads import paddle_workloads

ENGINES = {
    "sotjit": sotjit.symbolic_translate,
    "sotjit_frozen": functools.partial(sotjit.symbolic_translate, freeze=True),
}

if __name__ == "__main__":
    paddle.seed(0)
    worker.serve(ENGINES, paddle_workloads, paddle_steps)
