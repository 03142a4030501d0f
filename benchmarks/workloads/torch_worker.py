"""The worker process of the PyTorch engines. It needs neither Paddle nor sotjit."""

import torch

from benchmarks.harness import worker
from benchmarks.training import torch_steps
from benchmarks.workloads import torch_workloads

ENGINES = {"torch_eager": lambda function: function, "torch_compile": torch.compile}

if __name__ == "__main__":
    worker.serve(ENGINES, torch_workloads, torch_steps)
