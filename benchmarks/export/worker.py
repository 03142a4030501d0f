"""Runs a model on one engine, and imports nothing else, as the whole process is timed.

It answers for the first image at once, with its peak megabytes. Each line of its input then names
an image, and it replies with the seconds of that call.
"""

import os
import sys
import time

import numpy as np


def opened(engine: str, path: str):
    if engine == "onnxruntime":
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, settings)
        return lambda image: session.run(None, {session.get_inputs()[0].name: image})
    if engine == "jit":
        return __import__("sotjit").load(path)
    sys.path.insert(0, os.path.dirname(path))
    return __import__(os.path.basename(path)).Model(threads=1)


def main(engine: str, path: str, folder: str) -> None:
    model = opened(engine, path)
    (answer,) = model(np.load(f"{folder}/0.npy"))
    with open("/proc/self/status") as status:
        print(next(int(x.split()[1]) for x in status if x.startswith("VmHWM")) / 1024, flush=True)
    np.save(f"{folder}/{engine}.npy", answer)
    for line in sys.stdin:
        image, start = np.load(f"{folder}/{line.strip()}.npy"), time.perf_counter()
        model(image)
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
