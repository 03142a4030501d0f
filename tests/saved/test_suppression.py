"""A saved detector's non-maximum suppression is native, however many boxes survive."""

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec
from saved.exporting import assert_close, check, normal, save
from saved.test_native_loops import LIMIT, native_calls, zero

import sotjit
from sotjit.paddle_compat import versions

pytestmark = pytest.mark.skipif(not versions.HAS_PLAIN_SUPPRESSION, reason="it is eager on ARM")


def detected(x):
    boxes = paddle.concat([x[..., :2], x[..., :2] + x[..., 2:4].abs() * 3], -1)
    scores = x[..., 4:].transpose([0, 2, 1])
    return paddle._C_ops.multiclass_nms3(boxes, scores, None, 0.5, 30, 20, 0.4, True, 1.0, -1)


def test_one_compile_serves_every_size_and_no_detections(tmp_path):
    folder = save(detected, tmp_path, [None, None, 7])
    calls = [normal(2, 40, 7)], [normal(2, 30, 7) - 9], [normal(3, 90, 7)]
    with sotjit.record() as report:
        check(folder, *calls, tolerance=0, full_graph=True)
    native = [node.name for info in report.fragments for node in info.kernels()]
    assert native.count("padded_multiclass_nms3") == 1


def test_polygons_are_left_to_paddle(tmp_path):
    def function(corners, scores):
        return paddle._C_ops.multiclass_nms3(corners, scores, None, 0.5, 9, 9, 0.4, True, 1.0, -1)

    folder = save(function, tmp_path, [1, None, 8], InputSpec([1, 2, None]))
    square = np.float32([0, 0, 3, 0, 3, 3, 0, 3])
    assert check(folder, [square + normal(1, 6, 1), normal(1, 2, 6)]).eager_ops == 1


def test_a_loop_cuts_the_results_natively(tmp_path):
    def function(x, limit):
        step, found = zero(), detected(x)[0]
        while step < limit:
            found = detected(x - step.astype("float32") * 0.1)[0]  # In the end it is empty.
            step += 1
        return found

    folder, x = save(function, tmp_path, [None, None, 7], LIMIT), normal(2, 40, 7)
    model = sotjit.load(folder)
    for turns in (60, 3, 12, 60):  # Paddle's predictor would pass on no empty tensor.
        assert_close(model(x, np.array(turns)), [function(paddle.to_tensor(x), turns).numpy()])
    assert native_calls(model, x, np.array(60)) == native_calls(model, x, np.array(90))
