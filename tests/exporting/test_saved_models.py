"""A saved model's loops and branches are compiled ahead, on all their sides and for all sizes."""

import numpy as np
import paddle
import pytest
from paddle.base import core
from paddle.static import InputSpec
from saved.exporting import assert_close, config_for, normal, predict, save
from saved.test_native_loops import (
    LIMIT,
    Decoder,
    branching,
    calls_for,
    filling,
    listing,
    resampling,
    zero,
)
from support.exports import exported

import sotjit

pytestmark = pytest.mark.filterwarnings("error::sotjit.SotjitWarning")


def check(model, saved, calls):
    predictor = core.create_predictor(config_for(saved))
    for call in calls:
        assert_close(model(*call), predict(predictor, *call), 1e-3)


def several(x, limit):
    return branching(x, limit), filling(x, limit), resampling(x, limit)


@pytest.mark.parametrize("function", [several, listing])
def test_loops_and_branches_equal_paddle(function, tmp_path):
    saved = save(function, tmp_path / "saved", [None, 4], LIMIT)
    check(exported(saved, tmp_path), saved, calls_for((2, 70), (2, 0), (1, 1), (3, 6), (19, 2)))


def test_a_state_that_is_written_in_place_takes_any_batch(tmp_path):
    def choosing(x, limit):
        chosen, step = paddle.zeros([x.shape[0], 9], "int64"), zero()
        while step < limit:
            x = x.cos() * 2
            chosen[:, step] = x.argmax(1)
            step += 1
        return chosen

    saved = save(choosing, tmp_path / "saved", [None, 4], LIMIT)
    check(exported(saved, tmp_path), saved, calls_for((1, 3), (2, 3), (5, 0)))


def test_a_beam_search_grows_its_empty_caches(tmp_path):
    paddle.seed(0)
    saved = save(Decoder(beams=True), tmp_path / "saved", [3, None, 4], LIMIT)
    calls = [[normal(3, length, 4), np.array(limit)] for length, limit in [(5, 30), (1, 1), (9, 2)]]
    check(exported(saved, tmp_path), saved, calls)


def test_a_size_with_no_formula_stays_open(tmp_path):
    def halving(x):
        rows = (paddle.shape(x)[0].astype("float32") * 0.6).ceil().astype("int64")
        return x[:rows] + paddle.ones([rows, 1]) if rows > 9 else x.sum()[None, None]

    saved = save(halving, tmp_path / "saved", [None, 4])
    check(exported(saved, tmp_path), saved, [[normal(rows, 4)] for rows in (1, 16, 17, 999)])


def test_sizes_may_come_from_data_and_from_suppression(tmp_path):
    def detect(boxes, scores, count):
        options = 0.5, 20, 9, 0.4, True, 1.0, -1
        found, _, counts = paddle._C_ops.multiclass_nms3(boxes, scores, None, *options)
        if count > 1:
            assert count < 9
            counts += 1
        return found[:, 2:] * 2, counts, boxes[:, :count] + 1

    saved = save(detect, tmp_path / "saved", [None, 30, 4], [None, 2, 30], LIMIT)
    calls = [
        [np.sort(normal(images, 30, 4)), normal(images, 2, 30) + shift, np.array(count)]
        for images, shift, count in [(1, 0, 1), (3, 0, 8), (2, -9, 0)]
    ]
    check(model := exported(saved, tmp_path), saved, calls)
    with pytest.raises(ValueError, match="an assertion of the model fails"):
        model(*calls[0][:2], np.array(9))


def test_an_op_that_needs_paddle_is_found_on_a_side_that_no_example_takes(tmp_path):
    def rarely_random(x):
        return x + paddle.rand([4]) if x.sum() > 1e9 else x * 2

    saved = save(rarely_random, tmp_path / "saved", [None, 4])
    message = r"the op uniform \(number \d+ in .*inference.json\) needs Paddle, as it draws"
    with pytest.raises(sotjit.ExportError, match=message):
        sotjit.export(saved, tmp_path / "net")
    assert not (tmp_path / "net").exists()


def test_an_example_gives_sizes_that_no_probe_finds(tmp_path):
    def folding(x):
        return x.reshape([-1, 7, 11]).sum(1)

    saved = save(folding, tmp_path / "saved", [154])
    specs = [InputSpec([None])]
    with pytest.raises(sotjit.ExportError, match="the op reshape .* Give sizes that it accepts"):
        sotjit.export(saved, tmp_path / "net", specs)
    check(
        exported(saved, tmp_path, specs, examples=[[(77,)]]), saved, [[normal(77)], [normal(231)]]
    )
