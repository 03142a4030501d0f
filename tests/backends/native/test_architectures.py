"""What differs between x86 and ARM. `make test-arm` runs these on the latter."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import sotjit
from sotjit.backends.native import target
from sotjit.backends.native.kernels.microkernels import table
from sotjit.backends.native.llvm import dots
from sotjit.host import system
from sotjit.paddle_compat import versions

CORTEX_A72, NEOVERSE_N1 = 0x8FB, 0x119FFB  # What Linux reports of their features.
EXTREMES = [np.nan, -0.5, 1.5, 130, 300, 6e4, 2.0**31, 3e9, 5e9, 2.0**63, 1e19, 1e30, np.inf]


def assert_native_equals_eager(function, *arrays, eager_ops=0):
    sotjit.reset()
    tensors = [*map(paddle.to_tensor, arrays)]
    with sotjit.record() as report:
        results = sotjit.symbolic_translate(function, backend="native")(*tensors)
    assert report.graphs and not report.fallbacks and sotjit.stats().eager_ops == eager_ops
    for result, expected in zip(results, function(*tensors), strict=True):
        if expected.is_floating_point():
            np.testing.assert_allclose(result.numpy(), expected.numpy(), 1e-4, 1e-6)
        else:
            np.testing.assert_array_equal(result.numpy(), expected.numpy())


@pytest.mark.parametrize(
    "capabilities, instruction", [(CORTEX_A72, dots.PORTABLE), (NEOVERSE_N1, dots.SDOT)]
)
def test_sdot_is_chosen_where_linux_reports_it(capabilities, instruction, monkeypatch):
    monkeypatch.setattr(target.llvm, "get_process_triple", lambda: "aarch64-unknown-linux-gnu")
    monkeypatch.setattr(system, "hardware_capabilities", lambda: capabilities)
    host = target.Target.of(*target._host.__wrapped__())
    assert table.select(host, "int8").instruction is instruction


@pytest.mark.skipif(not versions.IS_ARM, reason="it asks an ARM CPU")
def test_this_cpu_gets_sdot_if_numpy_finds_it():
    has_it = np._core._multiarray_umath.__cpu_features__["ASIMDDP"]
    assert (table.select(target.Target.host(), "int8").instruction is dots.SDOT) == has_it


@pytest.mark.parametrize("dtype", ["int64", "int32", "int8", "uint8"])
@pytest.mark.parametrize("source", ["float32", "float64", "float16"])
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_cast_out_of_range_gives_what_eager_does(source, dtype):
    x = np.array([*EXTREMES, *np.negative(EXTREMES)] * 3, source)
    eager_ops = int((source, dtype) in versions.IRREGULAR_CASTS)
    assert_native_equals_eager(lambda x: [x.astype(dtype)], x, eager_ops=eager_ops)


@pytest.mark.parametrize("length", [5, 16, 19])
def test_a_softmax_of_infinities_and_nans_gives_what_eager_does(length):
    def softmaxes(q, k, mask):
        return F.softmax(mask), F.softmax(q @ k.transpose([0, 2, 1]) + mask) @ k

    q, k = np.random.default_rng(0).standard_normal((2, 1, length, 8), "float32")
    mask = np.zeros((1, length, length), "float32")
    mask[0, 0], mask[0, 1, 0], mask[0, 2, 2], mask[0, 3, -1] = -np.inf, np.nan, np.nan, np.nan
    mask[0, 4, 1] = np.inf
    assert_native_equals_eager(softmaxes, q, k, mask)
