"""What the disk cache holds never changes a result's bits."""

import os

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec
from support.processes import run, save

import sotjit
from sotjit import symbolic_translate
from sotjit.backends.native import cache


def test_second_run_repeats_the_first():
    source = """
        import hashlib, paddle, sotjit
        from paddle import nn
        paddle.seed(0)
        net = nn.Sequential(
            nn.Conv2D(3, 16, 3), nn.BatchNorm2D(16), nn.ReLU(), nn.Conv2D(16, 32, 3), nn.GELU(),
            nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(32, 64), nn.LayerNorm(64), nn.Tanh(),
        )
        optimizer = paddle.optimizer.Adam(0.01, parameters=net.parameters())

        @sotjit.symbolic_translate
        def step(x):
            net(x).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()

        for batch, size in [(8, 20)] * 4 + [(3, 33)]:
            step(paddle.randn([batch, 3, size, size]))
        print(hashlib.md5(b"".join(w.numpy().tobytes() for w in net.parameters())).hexdigest())
    """
    assert run(source) == run(source)


def bits_after(earlier_calls, call, cache):
    """Those of the call's result, when only the earlier calls have filled the disk cache."""
    os.environ["SOTJIT_CACHE_DIR"] = str(cache)
    for each in (*earlier_calls, call):
        sotjit.reset()
        result = each()
    return np.asarray(result).tobytes(), sotjit.stats().translations


class Reductions(nn.Layer):
    def forward(self, x):
        return (x.sum(1) + x.transpose([0, 2, 1]).mean(2)).sum(0)


@pytest.mark.parametrize("front_end", ["function", "model"])
def test_code_that_was_compiled_for_other_sizes_is_not_used(front_end, tmp_path, monkeypatch):
    from_disk, load = [], cache.load
    monkeypatch.setattr(cache, "load", lambda key: from_disk.append(load(key)) or from_disk[-1])
    save(Reductions(), InputSpec([None, None, 3]))

    def call(*shape):
        x = np.random.default_rng(0).normal(size=[*shape, 3]).astype("float32")
        if front_end == "model":
            return lambda: from_disk.clear() or sotjit.load("model")(x)[0]
        compiled = symbolic_translate(Reductions(), dynamic=True)
        return lambda: from_disk.clear() or compiled(paddle.to_tensor(x))

    cold = bits_after([], call(9, 28), tmp_path / "cold")
    assert bits_after([call(9, 27), call(2, 3)], call(9, 28), tmp_path / "used") == cold
    assert from_disk[-1] is None
    assert bits_after([], call(9, 28), tmp_path / "used")[0] == cold[0]
    assert from_disk[-1] is not None
