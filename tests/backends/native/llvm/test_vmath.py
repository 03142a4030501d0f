"""The vector functions keep their error bounds and the C library's special values."""

import ctypes
import math

import numpy as np
import pytest

from sotjit.backends.native.llvm import avx512, linker, objects, vmath
from sotjit.backends.native.llvm.irbuilder import FLOATS, INT, PTR, FunctionBuilder, Pointer
from sotjit.backends.native.target import Target

REFERENCES = {
    "erf": lambda x: np.vectorize(math.erf)(x.astype("float64")),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "pow": np.power,
}
SPECIAL = [0.0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 1e30, -1e30, np.inf, -np.inf, np.nan]


def evaluate(function, *arrays, lanes=8, write=None):
    dtype, f = arrays[0].dtype.name, FunctionBuilder()
    out, *inputs = (Pointer(f.parameter(PTR), FLOATS[dtype]) for _ in range(len(arrays) + 1))
    count = f.parameter(INT)
    for i in f.range(0, count, lanes):
        mask = f.first_lanes(count - i, lanes)
        values = [(source + i).load(lanes, mask) for source in inputs]
        name = vmath.name(function, dtype, lanes)
        (out + i).store(write(*values) if write else f.call(values[0].type, name, *values), mask)
    ir = f.define("@map")
    library = linker.link(objects.compile_ir(ir + vmath.definitions(ir), "map", Target.host()))
    result = np.empty_like(arrays[0])
    arguments = [array.ctypes.data for array in (result, *arrays)] + [result.size]
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))(library.address)(*arguments)
    return result


def reference(function, *arrays):
    exact = REFERENCES.get(function) or getattr(np, function)
    return exact(*(array.astype(np.longdouble) for array in arrays))


def samples(dtype, seed):
    """Every magnitude, the ranges where the functions bend, and the zeros of sine and cosine."""
    random = np.random.default_rng(seed)
    anything = np.frombuffer(random.bytes(160_000), dtype)
    ranges = [random.uniform(-size, size, 20_000) for size in (1, 7, 110, 760, 2e6)]
    zeros = np.arange(5_000) * np.pi / 2
    return random.permutation(np.concatenate([anything, *ranges, zeros], dtype=dtype))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("function", vmath.FUNCTIONS)
@np.errstate(all="ignore")
def test_error_is_within_the_bound(function, dtype):
    arrays = [samples(dtype, seed) for seed in range(2 if function == "pow" else 1)]
    got, exact = evaluate(function, *arrays), reference(function, *arrays)
    rounded = exact.astype(dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    if function == "sigmoid":  # As in Paddle, it is 0 once exp(-x) overflows.
        finite &= rounded > np.finfo(dtype).tiny
    errors = np.abs(got - exact)[finite] / np.spacing(np.abs(rounded[finite]))
    assert errors.max() <= vmath.ERROR_BOUNDS[function]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("function", vmath.FUNCTIONS)
@np.errstate(all="ignore")
def test_special_values_are_exact(function, dtype):
    arrays = [np.array(SPECIAL, dtype)]
    if function == "pow":
        arrays = [grid.ravel() for grid in np.meshgrid(*arrays * 2)]
    got, want = evaluate(function, *arrays), reference(function, *arrays).astype(dtype)
    special = np.isin(np.abs(want), [0, 1, np.inf])
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    assert got[special].tobytes() == want[special].tobytes()


@pytest.mark.parametrize("lanes", [1, 4, 16])
def test_every_width_gives_the_same_result(lanes):
    x = samples("float32", 0)
    np.testing.assert_array_equal(evaluate("sin", x, lanes=lanes), evaluate("sin", x))


@pytest.mark.skipif(not Target.host().has("avx512f"), reason="needs AVX-512")
@pytest.mark.parametrize("lanes", [1, 16, 32])
@np.errstate(all="ignore")
def test_the_forms_for_avx512_are_as_accurate(lanes):
    x = np.append(samples("float32", 0), np.array(SPECIAL, "float32"))
    got = {k: evaluate(k, x, lanes=lanes, write=write) for k, write in avx512.FUNCTIONS.items()}
    for function in "exp", "sigmoid":
        np.testing.assert_array_equal(got[function], evaluate(function, x))
    exact, is_number = reference("erf", x), ~np.isnan(x)
    errors = np.abs(got["erf"] - exact) / np.spacing(np.abs(exact.astype("float32")))
    assert errors[is_number].max() <= vmath.ERROR_BOUNDS["erf"]
    assert np.isnan(got["erf"][~is_number]).all() and np.abs(got["erf"][is_number]).max() == 1
    special = (np.abs(x) > 4) | (x == 0)
    assert got["erf"][special].tobytes() == np.copysign(x != 0, x)[special].tobytes()
