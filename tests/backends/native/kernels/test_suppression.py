"""Non-maximum suppression gives Paddle's rows, bit for bit and in Paddle's order."""

import numpy as np
import paddle
import pytest
from paddle import _C_ops
from support.native_comparison import SPECIAL, native

import sotjit
from sotjit.backends.native.runtime.profile import profile
from sotjit.paddle_compat import versions

pytestmark = pytest.mark.skipif(not versions.HAS_PLAIN_SUPPRESSION, reason="it is eager on ARM")
SEEDS = range(40)


def drawn_boxes(random, *shape, dtype="float32"):
    """Many are equal or only touch, and a few are empty, inside out or not finite."""
    corner, extent = random.integers(0, 12, (*shape, 2)), random.integers(-1, 9, (*shape, 2))
    boxes = np.concatenate([corner, corner + extent], -1) * random.choice([1, 0.1])
    return with_specials(random, boxes).astype(dtype)


def drawn_scores(random, *shape, dtype="float32"):
    """With many ties, some of which only float64 could break."""
    scores = random.integers(0, random.choice([3, 9, 999]), shape) / 8 + random.random(shape) * 1e-9
    return with_specials(random, scores * (random.random() > 0.1)).astype(dtype)


def with_specials(random, data):
    is_special = random.random(data.shape) < random.choice([0, 0, 0.03])
    return np.where(is_special, random.choice(SPECIAL, data.shape), data)


def assert_same(got, expected):
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True)


def compare(name, draw, *options):
    function = lambda *tensors: getattr(_C_ops, name)(*tensors, *options)
    sotjit.reset()
    compiled = native(function, dynamic=True)
    with profile() as times:
        for seed in SEEDS:
            arrays = draw(np.random.default_rng(seed))
            tensors = [x if x is None else paddle.to_tensor(x) for x in arrays]
            got, expected = compiled(*tensors), function(*tensors)
            assert_same(*([x] if name == "nms" else x for x in (got, expected)))
    assert launches(times) == len(SEEDS)


def launches(times):
    return sum(len(x) for label, x in times.items() if label.startswith(("detect", "suppress")))


def shared_boxes(dtype):
    def draw(random):
        images, classes, length = (
            random.integers(2, 4),
            random.integers(2, 6),
            random.integers(2, 99),
        )
        boxes = drawn_boxes(random, images, length, dtype=dtype)
        return boxes, drawn_scores(random, images, classes, length, dtype=dtype)

    return draw


def ragged_boxes(random):
    counts, classes = random.integers(0, 40, random.integers(2, 5)), random.integers(2, 6)
    shape = counts.sum() + random.integers(2, 4), classes
    return drawn_boxes(random, *shape), drawn_scores(random, *shape), counts.astype("int32")


@pytest.mark.parametrize(("dtype", "threshold"), [("float32", 0.25), ("float64", 0.1)])
def test_nms(dtype, threshold):
    draw = lambda random: [drawn_boxes(random, random.integers(2, 200), dtype=dtype)]
    compare("nms", draw, threshold)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", (0.125, 30, 20, 0.25, True, 1.0, -1)),
        ("float32", (-1.0, -1, -1, 0.9, False, 0.9, 0)),
        ("float64", (0.1, -1, 7, 0.1, False, 1.0, 1)),
    ],
)
def test_multiclass_nms(dtype, options):
    compare("multiclass_nms3", lambda x: (*shared_boxes(dtype)(x), None), *options)


@pytest.mark.parametrize("limits", [(9, 12), (-1, -1)])
def test_multiclass_nms_of_regions(limits):
    compare("multiclass_nms3", ragged_boxes, 0.1, *limits, 0.3, True, 1.0, 0)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", (0.125, 30, 20, 0.1, False, 2.0, -1, True)),
        ("float32", (0.0, -1, -1, 0.0, True, 2.0, 0, False)),
        ("float64", (0.1, 17, 50, 0.2, True, 0.7, 1, True)),
    ],
)
def test_matrix_nms(dtype, options):
    compare("matrix_nms", shared_boxes(dtype), *options)


def test_threads_share_the_classes(monkeypatch):
    def draw(random):
        return drawn_boxes(random, 2, 700), drawn_scores(random, 2, 700, 20).swapaxes(1, 2), None

    monkeypatch.setenv("SOTJIT_NUM_THREADS", "3")
    compare("multiclass_nms3", draw, 0.1, 100, 50, 0.3, True, 1.0, -1)


def test_counts_that_exceed_the_regions_raise_as_in_paddle():
    function = lambda *x: _C_ops.multiclass_nms3(*x, 0.1, 9, 9, 0.3, True, 1.0, 0)
    boxes, scores, counts = map(paddle.to_tensor, ragged_boxes(np.random.default_rng(1)))
    (compiled := native(function))(boxes, scores, counts)
    for each in (function, compiled):
        with pytest.raises(IndexError):
            each(boxes, scores, counts + 100)


def test_the_public_nms_is_one_graph():
    function = lambda boxes, scores: boxes[paddle.vision.ops.nms(boxes, 0.3, scores)] * 2
    random = np.random.default_rng(0)
    tensors = [*map(paddle.to_tensor, (drawn_boxes(random, 50), drawn_scores(random, 50)))]
    with profile() as times:
        assert_same([native(function)(*tensors)], [function(*tensors)])
    assert launches(times) == 1
