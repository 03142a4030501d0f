"""Samples of the ops of object detectors."""

import numpy as np
from ops.drawing import FLOATS, Operand
from ops.patterns import all_tracked, pair
from paddle import _C_ops
from paddle.vision import ops

from sotjit.graph.ops import suppression

ANCHORS = [10, 13, 16, 30, 33, 23]


def boxes(d, count, reach):
    """Corners, of which some lie outside 0 to `reach`, and some on whole numbers."""
    x = d.tensor([count, 4], low=-0.2 * reach, high=reach, grad=False)
    x.data[:, 2:] = x.data[:, :2] + np.abs(x.data[:, 2:]) + 0.5
    return x


def regions(function, *options, channels=None, bounds=(-2, 2)):
    def draw(d):
        sizes = [d.count(1, 3), channels or d.pick(1, 3, 17, 70), d.count(2, 9), d.count(2, 9)]
        x, counts = (
            d.tensor(sizes, FLOATS, *bounds),
            d.data.integers(0, 4, sizes[0]).astype("int32"),
        )
        counts[-1] += 1
        rois, size = boxes(d, counts.sum(), 9), 2 if channels else tuple(pair(d, 1, 4))
        rest = (d.pick(*each) for each in options)
        return function, x, rois, Operand(counts), size, d.pick(1.0, 0.5, 0.3), *rest

    return draw


def prior_box(d):
    x, image = (d.tensor([1, 2, d.count(*ends), d.count(*ends)]) for ends in ((1, 6), (9, 40)))
    low, high = d.pick(([4.0], None), ([2.0, 4.5], [6.0, 9.0]))
    ratios, steps = d.pick([1.0], [2.0, 3.0], [2.0, 0.5, 1.0]), d.pick([0.0, 0.0], [3.0, 2.5])
    options = d.flag(), d.flag(), steps, d.pick(0.5, 0.3), d.flag()
    return ops.prior_box, x, image, low, high, ratios, [0.1, 0.1, 0.2, 0.2], *options


def box_coder(d):
    count, other, axis = d.size(), d.size(), d.whole(0, 1)
    priors, listed = boxes(d, count, 9), [0.1, 0.1, 0.2, 0.2]
    variances = d.tensor([count, 4], low=0.1, high=1)
    if priors.data.dtype == "float32":  # Otherwise eager reads the list as the wrong type.
        variances = d.pick(variances, listed)
    if d.flag():
        return ops.box_coder, priors, variances, boxes(d, other, 9), "encode_center_size", d.flag()
    codes = d.tensor([*[other, count][:: 1 - 2 * axis], 4], low=-2, high=2)
    return ops.box_coder, priors, variances, codes, "decode_center_size", d.flag(), axis


def yolo_box(d):
    anchors, classes, aware = d.whole(1, 3), d.whole(1, 4), d.flag()
    x = d.tensor([d.size(), anchors * (5 + classes + aware), d.count(1, 5), d.count(1, 5)])
    sizes = Operand(d.data.integers(20, 90, [x.shape[0], 2]).astype("int32"))
    options = d.pick(0.01, 0.4), d.pick(8, 32), d.flag(), None, d.pick(1.0, 1.05), aware, 0.4
    return ops.yolo_box, x, sizes, ANCHORS[: 2 * anchors], classes, *options


def yolo_loss(d):
    batch, side = d.count(1, 3), d.count(2, 5)
    x = d.tensor([batch, 14, side, side], low=-2, high=2)
    truth = d.tensor([batch, 3, 4], low=0.1, high=0.9, grad=False)
    labels = Operand(d.data.integers(0, 2, [batch, 3]).astype("int32"))
    return ops.yolo_loss, x, truth, labels, ANCHORS, [0, 1], 2, 0.7, 8


def deformable_conv(d):
    groups, shared, kernel = d.pick(1, 1, 1, 2), d.whole(1, 2), pair(d, 1, 3)
    strides, pads, gaps = pair(d, 1, 2), pair(d, 0, 1), pair(d, 1, 2)
    batch, depth, sides = d.count(1, 3), d.pick(2, 6, 18), [d.count(5, 8), d.count(5, 8)]
    window = zip(sides, kernel, strides, pads, gaps)
    out = [(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in window]
    taps, make = shared * kernel[0] * kernel[1], lambda *shape: d.tensor(shape, low=-2, high=2)
    x, weight = make(batch, depth * groups, *sides), make(d.pick(2, 18) * groups, depth, *kernel)
    offset, mask = make(batch, 2 * taps, *out), d.pick(None, make(batch, taps, *out))
    if d.flag():  # Onto pixels and edges.
        offset.data[...] = np.round(offset.data * 2) / 2
    return ops.deform_conv2d, x, offset, weight, None, strides, pads, gaps, shared, groups, mask


def nms(function):
    return lambda d: (function, boxes(d, d.count(1, 40), 9), d.pick(0.1, 0.5))


def _candidates(d):
    images, classes, length = d.count(1, 3), d.count(1, 4), d.count(1, 20)
    corners = boxes(d, images * length, 9).data.reshape(images, length, 4)
    scores = d.data.random([images, classes, length]).astype(corners.dtype)
    return Operand(corners), Operand(scores), d.pick(0.1, 2.0), d.pick(-1, 5), d.pick(-1, 7)


def multiclass_nms(function):
    def draw(d):
        corners, scores, *limits = _candidates(d)
        return function, corners, scores, None, *limits, 0.4, d.flag(), 1.0, d.pick(-1, 0)

    return draw


def matrix_nms(function):
    return lambda d: (function, *_candidates(d), 0.1, d.flag(), 2.0, d.pick(-1, 0), d.flag())


SAMPLES = {
    "box_coder": box_coder,
    "deformable_conv": all_tracked(deformable_conv),
    "matrix_nms": matrix_nms(_C_ops.matrix_nms),
    "multiclass_nms3": multiclass_nms(_C_ops.multiclass_nms3),
    "nms": nms(_C_ops.nms),
    "padded_matrix_nms": matrix_nms(suppression.padded_matrix_nms),
    "padded_multiclass_nms3": multiclass_nms(suppression.padded_multiclass_nms3),
    "padded_nms": nms(suppression.padded_nms),
    "prior_box": prior_box,
    "psroi_pool": regions(ops.psroi_pool, channels=8),
    "roi_align": regions(ops.roi_align, (-1, 0, 1, 2), (False, True)),
    "roi_pool": regions(ops.roi_pool, bounds=()),
    "yolo_box": yolo_box,
    "yolo_loss": yolo_loss,
}
