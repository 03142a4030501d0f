"""Convolutions of a large image run band by band, with the results that they have one by one."""

import dataclasses

import numpy as np
import paddle
import pytest
from paddle import nn
from support.native_comparison import floats, native

import sotjit
from sotjit.backends.native.runtime.profile import profile
from sotjit.backends.native.target import Target


class Block(nn.Layer):
    """`keeps` says which inner results are read again."""

    def __init__(self, keeps="", stride=1):
        super().__init__()
        self.keeps, self.first = keeps, nn.Conv2D(5, 40, 1)
        self.depthwise = nn.Conv2D(40, 40, 3, stride, 1, groups=40)
        self.up, self.down = nn.Conv2D(40, 72, 1), nn.Conv2D(72, 40, 1)

    def forward(self, x):
        a = self.depthwise(self.first(x).tanh()).tanh()
        b = self.up(a).tanh()
        y = self.down(b)
        if self.keeps == "residual":
            y = y + a
        elif self.keeps == "mirrored":
            y = y + a.flip(2)
        elif self.keeps == "concat":
            y = paddle.concat([y, b], 1)
        return y.tanh()


def limit_images(monkeypatch, nbytes):
    host = Target.host
    smaller = lambda x: dataclasses.replace(x, tuning=x.tuning._replace(band_image_bytes=nbytes))
    monkeypatch.setattr(Target, "host", lambda: smaller(host()))
    sotjit.reset()


def results(block, shapes, **options):
    fast = native(block, freeze=True, dynamic=True, **options)
    with paddle.no_grad(), profile() as launches:
        found = [fast(paddle.to_tensor(floats(*shape))).numpy() for shape in shapes]
    return found, max(label.count("; then") for label in launches) + 1


SHAPES = (3, 5, 50, 37), (2, 5, 3, 300), (2, 5, 4, 4)


@pytest.mark.parametrize(
    ("keeps", "stride", "threads"),
    [("", 2, 1), ("residual", 1, 2), ("mirrored", 1, 1), ("concat", 1, 2)],
)
def test_a_chain_equals_eager(keeps, stride, threads, monkeypatch):
    monkeypatch.setenv("SOTJIT_NUM_THREADS", str(threads))
    limit_images(monkeypatch, 0)
    found, longest = results(block := Block(keeps, stride), SHAPES)
    assert longest >= (3 if keeps in ("", "residual") else 2)
    for y, shape in zip(found, SHAPES):
        np.testing.assert_allclose(y, block(paddle.to_tensor(floats(*shape))).numpy(), atol=2e-5)


def test_integers_round_alike_in_a_chain_and_alone(monkeypatch):
    block, runs = Block("residual"), []
    for nbytes in (0, 2**40):
        with monkeypatch.context() as patch:
            limit_images(patch, nbytes)
            runs.append(results(block, SHAPES, precision="int8"))
    (chained, longest), (alone, shortest) = runs
    assert (longest, shortest) == (3, 1) and all(map(np.array_equal, chained, alone))
