"""The peak follows eager's whatever a loop's length, and idle memory goes back."""

import random

import paddle
import paddle.nn.functional as F
import pytest
from paddle.distributed.fleet.utils import recompute
from support.eager_ops import eager_op
from support.native_comparison import native
from support.peaks import peak_of, resident

import sotjit

TURNS = range(32)


def recurrence(x, w):
    for _ in TURNS:
        x = (x @ w).tanh()
    return x


def windows(x, w):
    return sum((x[turn : turn + 4000].sum(0) * w[0]).sum() for turn in TURNS)


# Each tensor in a turn has 2 MB or more.
LOOPS = {
    "sum of products": lambda x, w: sum((x + turn) @ w for turn in TURNS),
    "two sums": lambda x, w: sum(y * y - y for y in ((x + turn) @ w for turn in TURNS)),
    "draws": lambda x, w: sum(x * paddle.rand(x.shape) for _ in TURNS),
    "dropout": lambda x, w: sum(F.dropout(x * turn, 0.5) for turn in TURNS),
    "eager ops between": lambda x, w: sum(
        eager_op(x.reshape([-1, 4]) * turn).sum(0) for turn in TURNS
    ),
    "dropped histories": lambda x, w: sum(
        eager_op((x + turn).tanh()).detach().mean() * w for turn in TURNS
    ),
    "unused results": lambda x, w: sum(
        (eager_op((x + turn).tanh()), w * turn)[1] for turn in TURNS
    ),
    "summaries": lambda x, w: sum(paddle.rand(x.shape).mean() * w for _ in TURNS),
    "stacked columns": lambda x, w: paddle.stack([((x + t) @ w)[:, 0] * 2 for t in TURNS]),
    "wide steps": lambda x, w: sum(
        (step @ w.reshape([4, -1])).square().sum()
        for step in x.flatten()[: 32 * 512].reshape([32, 128, 4]) * 2
    ),
    "lookups": lambda x, w: sum(F.embedding(paddle.full([4], t, "int64"), x).tanh() for t in TURNS),
    "recurrence": recurrence,
    "windows": windows,
}


@pytest.fixture(autouse=True)
def no_self_check(monkeypatch):
    monkeypatch.setenv("SOTJIT_SELF_CHECK", "0")
    sotjit.reset()


@pytest.mark.parametrize(("grad", "dynamic"), [(False, None), (False, True), (True, None)])
@pytest.mark.parametrize("name", LOOPS)
def test_the_peak_of_a_loop(name, grad, dynamic):
    x, w = paddle.ones([4096, 128]), paddle.ones([128, 128]) / 128
    x.stop_gradient = w.stop_gradient = not grad

    def job(function):
        result = function(x, w).sum()
        if grad:
            result.backward()

    compiled = native(LOOPS[name], dynamic=dynamic)
    job(compiled)
    assert peak_of(lambda: job(compiled)) < 1.1 * peak_of(lambda: job(LOOPS[name])) + 24
    assert sotjit.stats().native_ops > len(TURNS)


class Wide(paddle.nn.Layer):
    def forward(self, x):
        y = (x @ x.T).tanh()
        return y @ x, y


@pytest.mark.parametrize("drops_model", [False, True])
def test_idle_memory_goes_back(drops_model):
    models, x = [native(Wide())], paddle.ones([4096, 2])
    models[0](x[:8])
    models[0](x[:9])
    before = resident()
    models[0](x)
    assert resident() - before > 60
    models.clear() if drops_model else sotjit.reset()
    assert resident() - before < 10


def test_idle_memory_is_bounded():
    function, x = native(lambda x: (x @ x.T) @ x), paddle.ones([10_000, 2])
    function(x[:8])
    function(x[:9])
    before = resident()
    function(x)  # This needs 400 MB.
    assert resident() - before < 10


def test_recompute_saves_memory_at_sizes_far_above_the_traced_one():
    block = paddle.nn.Sequential(paddle.nn.Linear(64, 64), paddle.nn.Tanh())

    def step(x):
        x = block(x)
        for _ in range(4):
            x = recompute(lambda h: block(block(block(block(h)))), x)
        x.sum().backward()
        total = block[0].weight.grad.sum()
        block.clear_gradients(False)
        return total

    compiled = sotjit.symbolic_translate(step, dynamic=True, full_graph=True)
    for rows in (9, 10, 11):
        compiled(paddle.rand([rows, 64]))
    large = paddle.rand([2**14, 64])
    assert peak_of(lambda: compiled(large)) < 1.5 * peak_of(lambda: step(large))


def test_outputs_of_any_sizes_share_freed_memory_and_never_overlap():
    sotjit.reset()
    fill, draws = native(lambda x, value: x + value), random.Random(0)
    for size in 5, 2**23:
        start = fill(paddle.zeros([size]), paddle.ones([1])).data_ptr()
    kept = {}
    for turn in range(300):
        x, value = paddle.zeros([draws.randrange(2**15, 2**17)]), paddle.full([1], float(turn))
        kept[draws.randrange(12)] = fill(x, value), turn
        assert all((y[::999] == value).all() and y[-1] == value for y, value in kept.values())
    assert all(0 <= y.data_ptr() - start < 2**25 for y, _ in kept.values())
