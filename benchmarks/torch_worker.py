"""The worker process of the PyTorch engines. It needs neither Paddle nor sotjit."""

import torch

from benchmarks import torch_steps, torch_workloads, worker

ENGINES = {"torch_eager": lambda function: function, "torch_compile": torch.compile}

if __name__ == "__main__":
    worker.serve(ENGINES, torch_workloads, torch_steps)
