"""Fixtures that several test files ask for by name. `conftest.py` makes them known."""

import paddle
import pytest

import sotjit


@pytest.fixture
def inference():
    """Nothing is compiled yet, weights are drawn from a fixed seed, and gradients are off."""
    sotjit.reset()
    paddle.seed(0)
    with paddle.no_grad():
        yield
