"""Runs one OCR model on one engine. Each line of its input asks for a call at a new size."""

import importlib
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.harness.worker import peak_megabytes, take_standard_output
from benchmarks.ocr import models

# Each of these pauses once after its imports, and then yields the function that runs the model.
Stages = Iterator[Callable[[np.ndarray], np.ndarray] | None]


def on_paddle(model: str, threads: int, engine: str) -> Stages:
    from paddle import inference

    if engine.startswith("sotjit"):
        importlib.import_module("sotjit").install(precision="int8" if "int8" in engine else "fp32")
    yield None
    program = models.program_of(model)
    config = inference.Config(str(program), str(program.with_suffix(".pdiparams")))
    config.disable_onednn()
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(threads)
    predictor = inference.create_predictor(config)
    source = predictor.get_input_handle(*predictor.get_input_names())

    def run(image: np.ndarray) -> np.ndarray:
        source.copy_from_cpu(image)
        predictor.run()
        return predictor.get_output_handle(*predictor.get_output_names()).copy_to_cpu()

    yield run


def on_openvino(model: str, threads: int, engine: str) -> Stages:
    sys.modules["openvino_telemetry"] = None  # Or else OpenVINO would report to its makers.
    core = importlib.import_module("openvino").Core()
    nncf = importlib.import_module("nncf") if "int8" in engine else None
    yield None
    network = core.read_model(models.onnx_of(model))
    if nncf:
        calibration = list(itertools.islice(models.images(models.MODELS[model].sizes), 4))
        network = nncf.quantize(network, nncf.Dataset(calibration), subset_size=len(calibration))
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    yield lambda image: request.infer([image])[0]


def on_onnxruntime(model: str, threads: int, engine: str) -> Stages:
    import onnxruntime

    yield None
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(models.onnx_of(model), settings)
    yield lambda image: session.run(None, {session.get_inputs()[0].name: image})[0]


def main(engine: str, model: str, threads: str, result: str) -> None:
    """Replies for the start-up (loading and two sizes, no imports), and then for each call.

    A reply is the seconds taken, and the peak megabytes above the imports.
    """
    replies = take_standard_output()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(threads)])
    openers = {"openvino": on_openvino, "onnxruntime": on_onnxruntime}
    stages = openers.get(engine.partition("_")[0], on_paddle)(model, int(threads), engine)
    next(stages)
    inputs, imports = models.images(models.MODELS[model].sizes), peak_megabytes()
    first = list(itertools.islice(inputs, 2))

    def reply(start: float) -> None:
        print(json.dumps([time.perf_counter() - start, peak_megabytes() - imports]), file=replies)

    start = time.perf_counter()
    run = next(stages)
    outputs = [np.array(run(image)) for image in first]
    np.savez(result, *outputs)
    reply(start)
    for _, image in zip(sys.stdin, inputs):
        start = time.perf_counter()
        run(image)
        reply(start)


if __name__ == "__main__":
    main(*sys.argv[1:])
