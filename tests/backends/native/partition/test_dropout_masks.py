"""Dropout's masks are those that Paddle would draw."""

import numpy as np
import paddle
import pytest

from sotjit.backends.native.runtime import mask_drawing
from sotjit.paddle_compat import generator


def test_this_paddles_generator_is_found():
    assert generator.can_fill_masks()


def test_an_untested_paddles_functions_are_not_called(monkeypatch):
    monkeypatch.setattr(paddle, "__version__", "3.99.0")
    monkeypatch.setattr(generator, "_twister", None)
    assert generator._functions.__wrapped__() is None


@pytest.mark.parametrize("rate", [0.0, 1e-9, 0.1, 0.5, 0.999, 1.0])
def test_masks_and_the_stream_after_them_are_eagers(rate):
    def draws(mask_of):
        paddle.seed(3)
        for count in (1, 310, 1, 312, 313, 50_000):
            yield mask_of(count).numpy() != 0
            paddle.set_rng_state(paddle.get_rng_state())
        yield paddle.rand([2]).numpy()

    options = "upscale_in_train", 0, False
    expected = [
        *draws(lambda n: paddle._C_ops.dropout(paddle.ones([n]), None, rate, False, *options))
    ]
    found = draws(lambda n: mask_drawing.draw([n], rate, *options))
    assert all(map(np.array_equal, found, expected))
