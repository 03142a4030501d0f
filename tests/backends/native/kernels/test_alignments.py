"""The CTC loss equals eager's on unusual labels, in one graph for all lengths."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from support.native_comparison import native

import sotjit

LABELS = [[1, 1, 2], [2, 0, 3], [3, 3, 3], [1, 2, 3]]


def losses(x, labels, durations, lengths):
    return F.ctc_loss(x, labels, durations, lengths, reduction="none")


def loss_and_gradient(function, data, durations, lengths):
    x = paddle.to_tensor(data, stop_gradient=False)
    loss = function(
        x, paddle.to_tensor(LABELS, "int32"), *map(paddle.to_tensor, (durations, lengths))
    )
    loss.sum().backward()
    return loss.numpy(), x.grad.numpy()


def logits(frames, scale=1):
    return np.random.default_rng(frames).standard_normal((frames, 4, 5), "float32") * scale


@pytest.fixture
def compiled():
    sotjit.reset()
    return native(losses, dynamic=True)


@pytest.mark.parametrize("scale", [1, 60])
def test_rows_that_are_empty_infeasible_or_hold_a_blank(compiled, scale):
    for frames in 7, 9, 33:
        arguments = logits(frames, scale), [frames, frames - 1, 4, 6], [3, 3, 3, 0]
        got, expected = (loss_and_gradient(each, *arguments) for each in (compiled, losses))
        assert expected[0][2] == 0  # Three equal characters need five frames.
        np.testing.assert_allclose(got[0], expected[0], 1e-5)
        np.testing.assert_allclose(got[1], expected[1], 0, 1e-3 if scale > 1 else 2e-5)
    assert (sotjit.stats().translations, sotjit.stats().eager_ops) == (1, 0)


def test_a_label_longer_than_its_row_raises_eagers_error(compiled):
    loss_and_gradient(compiled, logits(7), [7] * 4, [3] * 4)
    with pytest.raises(ValueError, match="padded sequence length"):
        loss_and_gradient(compiled, logits(7), [7] * 4, [3, 4, 3, 3])


def test_with_all_labels_empty_every_frame_is_blank(compiled):
    data = logits(7)
    loss_and_gradient(compiled, data, [7] * 4, [3] * 4)  # The self-check of a trace runs eager.
    expected = -F.log_softmax(paddle.to_tensor(data))[..., 0].sum(0).numpy()
    np.testing.assert_allclose(
        loss_and_gradient(compiled, data, [7] * 4, [0] * 4)[0], expected, 1e-5
    )
