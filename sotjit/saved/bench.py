"""Compares a saved model on sotjit with the same on Paddle's own predictor."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sotjit.backends.native.runtime.profile import profile
from sotjit.config import Options
from sotjit.paddle_compat import inference
from sotjit.saved import configs, fallback, files, model, quantized_weights
from sotjit.saved.model import Model
from sotjit.saved.program import Spec

Shapes = Sequence[tuple[str | None, tuple[int, ...]]]

# Of an output's largest value, by precision. A quantized export may be a few steps off.
_TOLERANCES = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.02, "mixed": 0.02, "int8": 0.1}
_FEW_STEPS = 3 / 127
_SECONDS, _LEAST_CALLS, _MOST_CALLS = 2.0, 3, 200
_KERNELS = 10


class Verdict(NamedTuple):
    text: str
    agrees: bool


def shapes_for(specs: Mapping[str, Spec], shapes: Shapes) -> dict[str, Sequence[int]]:
    """The shape of each input, from those of `--shape`. Unnamed ones go to the inputs in order."""
    given = {name: shape for name, shape in shapes if name is not None}
    names, others = list(specs), [shape for name, shape in shapes if name is None]
    if set(given) - set(names) or len(given) + len(others) > len(names):
        raise ValueError(f"the model's inputs are {', '.join(map(repr, names)) or 'none'}")
    given |= zip([name for name in names if name not in given], others)
    batch, found = next((shape[0] for shape in given.values()), 1), dict[str, Sequence[int]]()
    for name, spec in specs.items():
        if name not in given and None in spec.shape[1:]:
            raise ValueError(f"the input {name!r} is {spec}, so it needs a --shape")
        found[name] = given.get(name) or [batch if n is None else n for n in spec.shape]
    return found


def sample_inputs(loaded: Model, shapes: Shapes) -> dict[str, np.ndarray]:
    """Random inputs, by name. Floats are from 0 to 1, and integers are 1."""
    inputs, random = {}, np.random.default_rng(0)
    for name, shape in shapes_for(loaded.input_specs, shapes).items():
        spec = loaded.input_specs[name]
        values = random.random(shape) if spec.dtype.startswith("float") else np.ones(shape)
        inputs[name] = np.asarray(values, spec.dtype)
    return inputs


def _paddles(
    found: files.Files, threads: int, inputs: Mapping[str, np.ndarray]
) -> Callable[[], list[np.ndarray]]:
    config = configs.for_files(found)
    config.set_cpu_math_library_num_threads(threads)
    predictor = inference.create_predictor(config)
    return lambda: [array for array, _ in fallback.run(predictor, inputs, {})]


def _times(run: Callable[[], object]) -> list[float]:
    times: list[float] = []
    while len(times) < _LEAST_CALLS or (sum(times) < _SECONDS and len(times) < _MOST_CALLS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times


def _verdict(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> Verdict:
    if ours.shape != theirs.shape:
        return Verdict(f"DIFFERS from Paddle's shape, {list(theirs.shape)}", False)
    if ours.dtype.kind != "f":
        count = np.count_nonzero(ours != theirs)
        return Verdict(f"DIFFERS in {count} elements" if count else "equal", not count)
    same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    error = np.abs(ours[~same] - theirs[~same]).max(initial=0)
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    agrees = bool(error <= tolerance * scale)
    words = f"{'within' if agrees else 'DIFFERS by'} {error:.1e}, of values up to {scale:.3g}"
    return Verdict(words, agrees)


def compare(
    path: str, shapes: Sequence[tuple[str | None, tuple[int, ...]]], options: Options
) -> Verdict:
    assert options.threads
    found, start = files.locate(path), time.perf_counter()
    loaded = model.from_files(found, options)
    inputs = sample_inputs(loaded, shapes)
    results = loaded(**inputs)
    first_call = time.perf_counter() - start
    with profile() as kernels:
        calls = _times(lambda: loaded(**inputs))
    reference = _paddles(found, options.threads, inputs)
    least = _FEW_STEPS if quantized_weights.is_quantized(loaded.program) else 0
    tolerance = max(_TOLERANCES[options.precision], least)
    verdicts = [_verdict(*pair, tolerance) for pair in zip(results, reference())]
    ours, theirs = statistics.median(calls), statistics.median(_times(reference))

    lines = [f"input {name}: {x.dtype}{list(x.shape)}" for name, x in inputs.items()]
    for name, x, verdict in zip(loaded.output_names, results, verdicts):
        lines.append(f"output {name}: {x.dtype}{list(x.shape)}, {verdict.text}")
    lines += [
        "",
        f"A call on {options.threads} thread{'s' * (options.threads > 1)}:",
        f"{theirs * 1e3:10.2f} ms  Paddle Inference, oneDNN off",
        f"{ours * 1e3:10.2f} ms  sotjit, {theirs / ours:.1f}x as fast",
        f"Loading and the first call took sotjit {first_call:.1f} s.",
        "",
        "The costliest kernels:",
    ]
    for label, times in sorted(kernels.items(), key=lambda item: -sum(item[1]))[:_KERNELS]:
        share, runs = sum(times) / sum(calls), round(len(times) / len(calls))
        repeats = f" ({runs} times)" * (runs > 1)
        lines.append(f"{sum(times) / len(calls) * 1e3:10.2f} ms {share:4.0%}  {label}{repeats}")
    outside = 1 - sum(map(sum, kernels.values())) / sum(calls)
    lines.append(f"{outside:.0%} of a call is spent in Python and in Paddle's own kernels.")
    return Verdict("\n".join(lines), all(verdict.agrees for verdict in verdicts))
