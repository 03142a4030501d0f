"""Resizing reads eager's pixels in large images too, where the rounding of a place shows."""

import numpy as np
import paddle.nn.functional as F
import pytest
from support.native_comparison import check, floats, native, tensors
from support.versions import needs_paddle_3_3

import sotjit
from sotjit.backends.native.runtime.profile import profile

SIDES = dict(linear=[2001], nearest=[901, 701], bilinear=[901, 701], bicubic=[901, 701])


@pytest.mark.parametrize("mode", SIDES)
def test_a_large_image_is_resized_as_in_eager(mode):
    def resized(x):
        sides = [n * 2 // 3 for n in x.shape[2:]]
        return F.interpolate(x, sides, mode=mode), F.interpolate(x, None, 1.1, mode)

    check(resized, floats(1, 1, *SIDES[mode]), grad=False, tolerance=1e-6)


def test_one_translation_serves_all_sizes():
    needs_paddle_3_3("exact product of a side and 1.3")

    def pyramid(x, grid):
        pooled = F.interpolate(F.adaptive_avg_pool2d(x, [3, 6]), x.shape[2:], mode="bicubic")
        larger = F.interpolate(F.interpolate(x + pooled, None, 2), None, 1.3, "bilinear")
        return F.grid_sample(larger, grid).flatten(2).cumsum(2).topk(3)[0]

    sotjit.reset()
    compiled = native(pyramid, dynamic=True)
    for batch, height, width in ((4, 7, 11), (3, 12, 18), (2, 2, 3), (5, 31, 8)):
        inputs = tensors([floats(batch, 6, height, width), floats(batch, width, 5, 2)], False)
        assert compiled(*inputs).allclose(pyramid(*inputs), 1e-5, 1e-5)
    assert (sotjit.stats().translations, sotjit.stats().eager_ops) == (1, 0)


@pytest.mark.parametrize(
    ("image", "channels_last", "dtype"),
    [
        ((2, 3, 9, 7), False, "float32"),
        ((2, 3, 9, 1), False, "float32"),
        ((2, 3, 1, 2), False, "float64"),
        ((2, 19, 5, 7), True, "float32"),
        ((1, 2, 3, 4, 5), False, "float32"),
    ],
)
def test_sampling_without_gradients_is_one_kernel(image, channels_last, dtype):
    def warp(x, grid):
        x = x.transpose([0, 3, 1, 2]) if channels_last else x
        return F.grid_sample(x, grid) * 2, F.grid_sample(x, grid, "bilinear", "border", False)

    x = floats(*image, dtype=dtype)
    x.flat[[0, -1]] = np.inf  # A point outside the image must not read these.
    x = np.moveaxis(x, 1, -1).copy() if channels_last else x
    grid = floats(image[0], *(3, 5, 7)[5 - len(image) :], len(image) - 2, dtype=dtype)
    with profile() as times:
        check(warp, x, grid, grad=False)
    assert any(label.startswith("sample") for label in times)
