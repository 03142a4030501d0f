"""An exact, fast tracing JIT for PaddlePaddle."""
