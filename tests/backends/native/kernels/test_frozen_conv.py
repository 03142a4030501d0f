"""Frozen convolutions take fast transforms, tile by tile, and keep zeros, signs and infinities."""

import dataclasses

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from support.kernel_harness import HOST, MACHINES, Machine

from sotjit.backends.native.kernels import frozen_conv
from sotjit.backends.native.kernels.conv import conv
from sotjit.backends.native.kernels.conv_schemes import Fourier, Winograd
from sotjit.prims.attributes import Conv, WindowShape

AVX2 = Machine(target=dataclasses.replace(HOST, vector_bytes=32, vector_registers=16))
# The shapes of the image and the weights, the stride, the dilation, and the scheme's class.
CASES = {
    "9x9": ((1, 17, 41, 43), (24, 17, 9, 9), 1, 1, Fourier),
    "7x6, dilated": ((1, 16, 58, 43), (16, 16, 7, 6), 1, 2, Fourier),
    "5x5": ((2, 72, 15, 19), (32, 72, 5, 5), 1, 1, Winograd),
    "3x3": ((2, 33, 22, 27), (65, 33, 3, 3), 1, 1, Winograd),
    "3x3, dilated": ((1, 32, 23, 35), (48, 32, 3, 3), 1, 3, Winograd),
    "3x3, sparse": ((2, 64, 45, 30), (64, 64, 3, 3), 1, 5, Winograd),
    "2x2": ((2, 64, 29, 33), (48, 64, 2, 2), 1, 1, Winograd),
    "1x7": ((9, 64, 1, 47), (64, 64, 1, 7), 1, 1, Winograd),
    "3x3, stride 2": ((1, 80, 63, 70), (112, 80, 3, 3), 2, 1, Winograd),
    "5x5, stride 2": ((1, 32, 62, 71), (32, 32, 5, 5), 2, 1, Winograd),
    "7x7, stride 3": ((1, 48, 70, 71), (48, 48, 7, 7), 3, 1, Winograd),
}


@pytest.fixture
def schemes(monkeypatch):
    """The schemes of the convolutions that a test plans."""
    planned, add_conv = [], frozen_conv.add_conv

    def record(plan, scheme, *others):
        planned.append(scheme)
        add_conv(plan, scheme, *others)

    monkeypatch.setattr(frozen_conv, "add_conv", record)
    return planned


def channels_last(array):
    return array.transpose(0, 2, 3, 1).astype("float32", order="C").transpose(0, 3, 1, 2)


def operands(name):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, "float32") for shape in CASES[name][:2]]


def window_of(name):
    _, shape, stride, dilation, _ = CASES[name]
    padding = tuple((taps - 1) // 2 * dilation for taps in shape[2:])
    return WindowShape((stride, stride), padding, (dilation, dilation))


def eager(name, x, w):
    x, w = (paddle.to_tensor(np.ascontiguousarray(each, "float64")) for each in (x, w))
    return F.conv2d(x, w, None, *map(list, window_of(name))).numpy()


def compiled(name, x, w, like, machine=MACHINES["float32"]):
    out, attrs = channels_last(np.full_like(like, np.nan)), Conv(window_of(name), 1)
    machine.run(conv, channels_last(x), w.astype("float32"), out, attrs=attrs, frozen=True)
    return out


def assert_accurate(name, x, w, machine=MACHINES["float32"], bound=2e-6):
    exact = eager(name, x, w)
    found = compiled(name, x, w, exact, machine)
    assert (abs(found - exact) <= bound * eager(name, abs(x), abs(w))).all()
    return found


@pytest.mark.parametrize("name", CASES)
def test_only_the_tiles_beside_a_hole_are_direct(name, schemes):
    x, w = operands(name)
    x[..., 1 : x.shape[-1] // 3] = 0
    found = assert_accurate(name, x, w, bound=1e-5)
    unchecked = compiled(name, x, w, found, MACHINES["fast math"])
    assert {type(scheme) for scheme in schemes} == {CASES[name][-1]}
    assert np.array_equal(found[..., -1], unchecked[..., -1])
    assert not np.array_equal(found, unchecked)


@pytest.mark.parametrize("name", ["9x9", "3x3, stride 2"])
@pytest.mark.parametrize("machine", ["AVX2", "NEON tiles", "threads", "small caches", "symbolic"])
def test_any_machine_runs_the_schemes(name, machine, schemes):
    x, w = operands(name)
    x[..., :9, :9] = 0
    assert_accurate(name, x, w, MACHINES.get(machine, AVX2))
    assert schemes


def test_tiles_fit_the_pixels_that_a_dilation_leaves(schemes):
    assert_accurate("3x3, sparse", *operands("3x3, sparse"))
    assert schemes[0].tile == (3, 3)


def test_an_image_far_smaller_than_the_traced_one_is_direct(schemes):
    x, w = operands("9x9")
    x = x[..., :2, :3] * np.array([1, 1e9, 1], "float32")
    fast_math = dataclasses.replace(HOST, fast_math=True)
    assert_accurate("9x9", x, w, Machine(target=fast_math, traced=lambda size: 30 * size))
    assert schemes


@pytest.mark.parametrize("name", ["9x9", "2x2", "5x5, stride 2"])
@pytest.mark.parametrize("value", [np.inf, np.nan, 3e37])
def test_a_pixel_out_of_range_spoils_only_its_own_windows(name, value):
    x, w = operands(name)
    x[0, 3, 20, 21] = value
    exact = eager(name, x, w)
    found = compiled(name, x, w, exact)
    np.testing.assert_allclose(found, exact, 1e-5, 3e-4)


@pytest.mark.parametrize("name", ["9x9", "3x3, stride 2"])
def test_a_mask_on_the_filters_keeps_its_zeros(name):
    x, w = operands(name)
    x[:, 0, :, 20:] = 0
    w[:, 1:] = 0
    assert (assert_accurate(name, x, np.tril(w)) == 0).any()


@pytest.mark.parametrize("name", ["9x9", "5x5", "2x2", "5x5, stride 2"])
def test_the_most_uneven_tiles_that_pass_are_accurate(name):
    x, w = operands(name)
    x *= np.where(x[:, :1] > 2, 15, 1) / abs(x).sum(1, keepdims=True)
    assert_accurate(name, x, w, bound=2e-5)
