"""The worker process of Paddle's own engines."""

import functools
import os
import tempfile

import paddle
from paddle import inference

from benchmarks.harness import worker
from benchmarks.training import paddle_steps
from benchmarks.workloads import paddle_workloads


def exported(layer):
    """Exports a Layer, and returns a function that runs it on Paddle Inference with oneDNN."""

    @functools.cache
    def predictor(shape):
        with tempfile.TemporaryDirectory() as folder:
            paddle.jit.save(layer, f"{folder}/m", input_spec=[paddle.static.InputSpec(shape)])
            config = inference.Config(f"{folder}/m.json", f"{folder}/m.pdiparams")
            config.enable_onednn()
            config.set_cpu_math_library_num_threads(int(os.environ["OMP_NUM_THREADS"]))
            return inference.create_predictor(config)

    return lambda x: predictor(tuple(x.shape)).run([x])[0]


ENGINES = {
    "eager": lambda function: function,
    "paddle_sot": functools.partial(paddle.jit.to_static, full_graph=False),
    "paddle_inference": exported,
}

if __name__ == "__main__":
    paddle.seed(0)
    worker.serve(ENGINES, paddle_workloads, paddle_steps)
