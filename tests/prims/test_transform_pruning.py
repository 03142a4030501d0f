"""Random programs that read and write a few parts of a spectrum give eager's results."""

import random

import numpy as np
import paddle
import pytest
from paddle import fft

import sotjit

PAIRS = [(fft.rfftn, fft.irfftn), (fft.fftn, fft.ifftn), (fft.ihfftn, fft.hfftn)]


def program(seed):
    """A function of a tensor of rank 3, with the gradient of its result."""
    draw = random.Random(seed)
    forward, inverse = draw.choice(PAIRS)
    axes, norm = draw.sample(range(3), draw.randint(1, 3)), draw.choice(["backward", "ortho"])

    def keys(widths):
        ends = lambda m: [slice(m), slice(-m, None), slice(1, m + 1), slice(0, 2 * m, 2)]
        return tuple(draw.choice(ends(m)[:3] * 3 + ends(m)) if m else slice(None) for m in widths)

    widths = [draw.choice([0, 1, 2, 3]) for _ in range(3)]
    moves = [(keys(widths), keys(widths), draw.random()) for _ in range(draw.randint(1, 3))]
    is_kept, is_cropped = draw.random() < 0.15, draw.random() < 0.3

    def step(x):
        spectrum = forward(x, axes=axes, norm=norm)
        out = spectrum * 2 if is_kept else paddle.zeros_like(spectrum)
        for source, target, number in moves:
            part = spectrum[source] * complex(number, 1)
            out[target] = out[target] + part if number < 0.25 else part
        y = inverse(out, [x.shape[axis] for axis in axes], axes, norm)
        y = paddle.as_real(y) if y.is_complex() else y
        y = y[:, 1:4] if is_cropped else y
        return y.detach().clone(), paddle.grad(y.sin().sum(), x)[0]

    return step


def compare(seed):
    sotjit.reset()
    step, data = program(seed), np.random.default_rng(seed)
    compiled = sotjit.symbolic_translate(step, dynamic=bool(seed % 2))
    for _ in range(1 + 2 * (seed % 2)):
        x = paddle.to_tensor(data.standard_normal(data.integers(10, 40, 3)), stop_gradient=False)
        for ours, theirs in zip(compiled(x), step(x)):
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-9, err_msg=str(seed))
    assert sotjit.stats().eager_ops == 0


@pytest.mark.parametrize("seed", range(12))
def test_a_pruned_transform_gives_what_eager_does(seed):
    compare(seed)
